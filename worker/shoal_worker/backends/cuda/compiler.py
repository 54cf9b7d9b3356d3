"""From a Triton kernel to a cubin, by way of a disk cache. It needs no GPU and no driver.

Triton's calling convention is its own affair, so it is checked here and known nowhere else.
"""

import hashlib
import pickle
import re
import tempfile
import threading
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shoal_core.errors import DeviceError
from shoal_core.paths import cache_dir
from shoal_worker.backends.cuda.plan import ALIGNMENT, Variant
from shoal_worker.backends.digest import source_digest
from shoal_worker.sizing import available_cores


class Target(NamedTuple):
    capability: int  # 90 for sm_90
    shared_bytes: int  # the most that a program can have


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int
    null_pointers: int  # that follow its arguments


class _Source(ASTSource):  # type: ignore[misc]
    """Threads take turns at the stages that parse Python: `ast.parse` is not safe for two."""

    _turn = threading.RLock()

    def hash(self) -> Any:
        with self._turn:
            return super().hash()

    def make_ir(self, *arguments: Any, **keywords: Any) -> Any:
        with self._turn:
            return super().make_ir(*arguments, **keywords)


def build(variants: Iterable[Variant], target: Target) -> dict[Variant, Binary]:
    variants = list(variants)
    # Triton's own cache would keep every stage of every kernel, and trust a damaged file.
    with tempfile.TemporaryDirectory() as scratch, triton.knobs.cache.scope():
        triton.knobs.cache.dir = scratch
        with ThreadPoolExecutor(min(available_cores(), 8)) as pool:
            binaries = pool.map(lambda variant: _cached(variant, target), variants)
            return dict(zip(variants, binaries, strict=True))


def _cached(variant: Variant, target: Target) -> Binary:
    name = variant.kernel.__name__
    identity = repr((source_digest("cuda"), triton.__version__, target, variant[1:]))
    key = hashlib.sha256(identity.encode()).hexdigest()[:24]
    path = cache_dir() / "kernels" / "cuda" / f"{name}-{key}"
    with suppress(OSError, zlib.error):  # zlib has a checksum
        return Binary(*pickle.loads(zlib.decompress(path.read_bytes())))
    binary = _compile(variant, target)
    with suppress(OSError):  # without the cache, the next start is only slower
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(zlib.compress(pickle.dumps(tuple(binary))))
        Path(file.name).replace(path)
    return binary


def _compile(variant: Variant, target: Target) -> Binary:
    kernel, constants = variant.kernel, dict(variant.constants)
    types = {name: kind for name, kind, _ in variant.types}
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    hints = {
        (kernel.arg_names.index(name),): [["tt.divisibility", ALIGNMENT]]
        for name, _, aligned in variant.types
        if aligned
    }
    for stages in range(variant.stages, 0, -1):
        compiled = triton.compile(
            _Source(kernel, signature, constants, hints),
            target=GPUTarget("cuda", target.capability, 32),
            # A multiply and an add are fused only where the source says so, in every variant.
            options={"num_warps": variant.warps, "num_stages": stages, "enable_fp_fusion": False},
        )
        if (meta := compiled.metadata).shared <= target.shared_bytes:
            break
    else:
        raise DeviceError(
            f"the kernel {meta.name} needs {meta.shared:,} bytes of shared memory for this model, "
            f"and the GPU has {target.shared_bytes:,}"
        )
    # The hidden arguments point to scratch memory, which may be null while there is none.
    parameters = set(re.findall(rf"\.param [^\n]*\b{meta.name}_param_(\d+)", compiled.asm["ptx"]))
    scratch = meta.global_scratch_size + meta.profile_scratch_size
    if len(parameters) != len(types) + 2 or scratch or meta.num_ctas != 1:
        raise DeviceError(f"Triton {triton.__version__} calls kernels in a way that Shoal does not")
    return Binary(meta.name, compiled.asm["cubin"], 32 * meta.num_warps, meta.shared, 2)
