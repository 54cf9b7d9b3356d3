"""A stand-in for the part of CuPy that Shoal uses, which records what it is asked to do.

Its device memory is the host's, and starts as NaN. Its stream is as lazy as a real one may be:
nothing runs until something waits for it, so a missing wait shows. `gpu.compiles` says whether it
is given real cubins, to check each launch against; `gpu.computes`, whether it then runs the
kernel's source in Triton's interpreter.
"""

import bisect
import ctypes
import functools
import sys
import weakref
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from shoal_worker.backends.cuda import compiler
from tests.support.gpu import cubins
from tests.support.gpu.interpreter import interpret

_SCALARS = {"i32": np.int32, "fp32": np.float32}
_MAX_DYNAMIC_SHARED = 8


@dataclass
class Gpu:
    compiles: bool = False
    computes: bool = True
    capability: int = 90
    shared_bytes: int = 232_448
    memory: int = 8 << 30
    error: Exception | None = None  # that every further wait raises
    log: list = field(default_factory=list)  # of (what, details), as they are started


gpu = Gpu()
_allocations, _pinned, _variants = {}, {}, {}


def reset(**settings):
    vars(gpu).update(vars(Gpu(**settings)))
    return gpu


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        names = {2: "cudaErrorMemoryAllocation", 700: "cudaErrorIllegalAddress"}
        super().__init__(names.get(status, f"error {status}"))
        self.status = status


class CUDADriverError(RuntimeError):
    pass


def _free_memory():
    return gpu.memory - sum(map(len, _allocations.values()))


def _holding(address, size, table):
    starts = sorted(table)
    found = table[starts[bisect.bisect(starts, address) - 1]]
    assert address in found, "this is no address of an allocation"
    assert address + size <= found.stop, "this reaches past its allocation"
    return found


class _Allocation:
    def __init__(self, size, table):
        self.bytes = np.zeros(size + 512, np.uint8)
        self.ptr, self.size = -(-self.bytes.ctypes.data // 256) * 256, size
        self.bytes = self.bytes[self.ptr - self.bytes.ctypes.data :][:size]
        table[self.ptr] = range(self.ptr, self.ptr + size)
        weakref.finalize(self, table.pop, self.ptr)


class Memory(_Allocation):
    def __init__(self, size):
        if size > _free_memory():
            raise CUDARuntimeError(2)
        super().__init__(size, _allocations)
        gpu.log.append(("allocate", size))
        if gpu.computes:
            self.bytes[: 1 << 20] = 0xFF


class PinnedMemory(_Allocation):
    def __init__(self, size):
        super().__init__(size, _pinned)


def PinnedMemoryPointer(mem, offset):
    view = (ctypes.c_ubyte * (mem.size - offset)).from_address(mem.ptr + offset)
    view.mem = mem
    return view


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def memset_async(self, value, size, stream):
        self._start("fill", size, stream, None, lambda: ctypes.memset(self.ptr, value, size))

    def copy_from_host_async(self, mem, size, stream):
        self._start("upload", size, stream, mem, lambda: ctypes.memmove(self.ptr, mem, size))

    def copy_to_host_async(self, mem, size, stream):
        self._start("download", size, stream, mem, lambda: ctypes.memmove(mem, self.ptr, size))

    def copy_from_device_async(self, src, size, stream):
        self._start("copy", size, stream, None, lambda: ctypes.memmove(self.ptr, src.ptr, size))

    def _start(self, what, size, stream, host, action):
        assert stream.captured is None, "CuPy refuses copies during a capture"

        def checked():
            _holding(self.ptr, size, _allocations)
            if host is not None:
                _holding(host, size, _pinned)
            if gpu.computes or what != "fill":
                action()

        gpu.log.append((what, size))
        if size:
            stream.queue.append(checked)


def ndarray(shape, dtype, memptr):
    assert np.prod(shape) * dtype.itemsize <= memptr.mem.size
    return SimpleNamespace(data=memptr)


class Stream:
    def __init__(self, non_blocking):
        self.queue, self.captured = deque(), None

    def record(self):
        assert self.captured is None
        self.queue.append(marker := lambda: None)

        def synchronize():
            gpu.log.append(("wait", None))
            if gpu.error:
                raise gpu.error
            while marker in self.queue:
                self.queue.popleft()()

        return SimpleNamespace(synchronize=synchronize)

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        launches, self.captured = self.captured, None
        return Graph(launches)


class Graph:
    def __init__(self, launches):
        self._launches = launches

    def upload(self, stream):
        pass

    def launch(self, stream):
        gpu.log.append(("graph", [launch.args[0] for launch in self._launches]))
        stream.queue.extend(self._launches)


class Module:
    def load(self, cubin):
        self._cubin = cubin

    def get_function(self, name):
        return Function(self._cubin, name)


class Function:
    def __init__(self, cubin, name):
        self.ptr, self.shared_limit = self, 48 << 10
        self._name, self._cubin = name, cubin
        self._variant, self._binary = _variants[cubin]

    def __call__(self, grid, block, args, shared_mem, stream):
        assert all(
            0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False)
        )
        assert self._binary.shared_bytes <= shared_mem <= self.shared_limit
        if gpu.compiles:
            given = self._name, [argument.itemsize for argument in args], *block
            assert given == cubins.signature(self._cubin)
        count = len(self._variant.types)
        assert not any(args[count:])
        for (name, kind, aligned), argument in zip(self._variant.types, args, strict=False):
            assert type(argument) is _SCALARS.get(kind, np.uint64), name
            assert not (aligned and argument % 16), name
        launch = functools.partial(_execute, self._variant, grid, args[:count])
        if stream.captured is None:
            gpu.log.append(("launch", self._variant))
        (stream.queue if stream.captured is None else stream.captured).append(launch)


def _execute(variant, grid, arguments):
    pointers = (int(argument) for argument in arguments if type(argument) is np.uint64)
    allocations = {_holding(pointer, 1, _allocations) for pointer in pointers}
    if gpu.computes:
        interpret(variant, grid, arguments, allocations)


def _properties(device):
    major, minor = divmod(gpu.capability, 10)
    limits = {"major": major, "minor": minor, "sharedMemPerBlockOptin": gpu.shared_bytes}
    return {"name": b"Stand-in GPU", "multiProcessorCount": 1, **limits}


def _set_attribute(f, attribute, value):
    assert attribute == _MAX_DYNAMIC_SHARED
    assert value <= gpu.shared_bytes
    f.shared_limit = value


def _build(variants, target, build=compiler.build):
    """Compile, or pretend to, and remember whose code each cubin is."""
    variants = list(variants)
    pretended = (
        compiler.Binary(each.kernel.__name__, repr(each).encode(), 32 * each.warps, 0, 2)
        for each in variants
    )
    binaries = (
        build(variants, target) if gpu.compiles else dict(zip(variants, pretended, strict=True))
    )
    _variants.update({binary.cubin: (variant, binary) for variant, binary in binaries.items()})
    return binaries


cuda = SimpleNamespace(
    Memory=Memory,
    MemoryPointer=MemoryPointer,
    PinnedMemory=PinnedMemory,
    PinnedMemoryPointer=PinnedMemoryPointer,
    Stream=Stream,
    function=SimpleNamespace(Module=Module),
    driver=SimpleNamespace(
        CUDADriverError=CUDADriverError,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=_MAX_DYNAMIC_SHARED,
        funcSetAttribute=_set_attribute,
    ),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceProperties=_properties,
        memGetInfo=lambda: (_free_memory(), gpu.memory),
    ),
)


def install():
    """Be CuPy for the rest of this process."""
    sys.modules.update({"cupy": sys.modules[__name__], "cupy.cuda": cuda})
    compiler.build = _build
