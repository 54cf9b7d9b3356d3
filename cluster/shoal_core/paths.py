"""Where Shoal keeps what it can make again: converted models and compiled kernels."""

import os
from pathlib import Path


def cache_dir() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SHOAL_CACHE_DIR") or user_cache / "shoal").expanduser().absolute()
