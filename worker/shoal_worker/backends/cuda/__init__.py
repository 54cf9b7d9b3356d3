"""NVIDIA GPUs: Triton kernels, compiled to cubins and launched by CuPy."""

import os
from importlib.util import find_spec


def installed() -> bool:
    return all(map(find_spec, ["cupy", "triton"]))


def obstacle() -> str | None:
    """What rules a GPU out, as far as that shows without loading any library."""
    if not installed():
        return "Shoal's `cuda` extra is not installed"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "NoDevFiles"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    return None
