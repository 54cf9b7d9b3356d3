"""All that needs a GPU: allocation, copies, launches and graphs, on one stream. Only this module
knows CuPy, and it uses none of CuPy's own kernels, so the driver is all that must be installed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, function, runtime
from numpy.typing import NDArray

from shoal_core.errors import DeviceError
from shoal_worker.backends.cuda.compiler import Binary, Target
from shoal_worker.backends.cuda.plan import Grid

Array = Any  # a cupy.ndarray
Launch = Callable[[Grid, tuple[np.generic, ...]], None]

_OLDEST = 80  # Ampere, the first whose tensor cores and copy engine Triton uses
_NO_DRIVER = 35  # cudaErrorInsufficientDriver, which is also the answer when there is none


@contextmanager
def failures() -> Iterator[None]:
    """Nothing is allocated after loading, so an error is of the kind that spoils the context."""
    try:
        yield
    except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        if isinstance(error, runtime.CUDARuntimeError) and error.status == _NO_DRIVER:
            raise DeviceError("the NVIDIA driver is missing, or too old for this CuPy") from None
        raise DeviceError(f"CUDA reports {error}") from error


class Device:
    """The first GPU that this process can see. Use it within `failures`."""

    def __init__(self) -> None:
        properties = runtime.getDeviceProperties(0)
        self.name: str = properties["name"].decode()
        capability = 10 * properties["major"] + properties["minor"]
        if capability < _OLDEST:
            raise DeviceError(
                f"the {self.name} is sm_{capability}; Shoal needs sm_{_OLDEST} or later"
            )
        self.target = Target(capability, properties["sharedMemPerBlockOptin"])
        self.processors: int = properties["multiProcessorCount"]
        self.stream = cupy.cuda.Stream(non_blocking=True)

    def free_memory(self) -> int:
        return int(runtime.memGetInfo()[0])

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A plain allocation of its own: not managed memory, and no pool."""
        size = int(np.prod(shape)) * dtype.itemsize
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
        memory.memset_async(0, size, self.stream)
        return cupy.ndarray(shape, dtype, memory)

    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory, which a copy reads or writes while the host goes on."""
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)
        return np.frombuffer(memory, np.uint8, size)

    def upload(self, array: Array, start: int, pinned: NDArray[np.uint8]) -> None:
        (array.data + start).copy_from_host_async(pinned.ctypes.data, len(pinned), self.stream)

    def download(self, pinned: NDArray[np.uint8], array: Array) -> None:
        array.data.copy_to_host_async(pinned.ctypes.data, len(pinned), self.stream)

    def mark(self) -> Callable[[], None]:
        """A way to wait for all that has been started so far."""
        wait: Callable[[], None] = self.stream.record().synchronize
        return wait

    def load(self, binary: Binary) -> Launch:
        module = function.Module()
        module.load(binary.cubin)
        kernel = module.get_function(binary.name)
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(kernel.ptr, limit, binary.shared_bytes)
        block, nulls = (binary.threads,), (np.uint64(0),) * binary.null_pointers

        def launch(grid: Grid, arguments: tuple[np.generic, ...]) -> None:
            kernel(grid, block, arguments + nulls, binary.shared_bytes, self.stream)

        return launch

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """A way to start the same launches again, as one graph."""
        self.stream.begin_capture()
        launches()
        graph = self.stream.end_capture()
        graph.upload(self.stream)
        return lambda: graph.launch(self.stream)
