"""Runs a kernel's own source on the CPU, in Triton's interpreter, and more strictly than it does.

Every access is checked against the allocation that the kernel was given, and a launch's programs
run in a shuffled order. `TRITON_INTERPRET` is not used, so the same process can also compile.
"""

import functools
import itertools
import random
from contextlib import ExitStack
from unittest import mock

import numpy as np
import triton.language as tl
from triton.language import core  # noqa: F401 (`_patch_lang` patches the modules that it sees)
from triton.runtime import JITFunction
from triton.runtime import interpreter as theirs

_builder, _shuffler = theirs.interpreter_builder, random.Random(0)
_OPTIONS = theirs.InterpreterOptions(sanitize_overflow=False)  # it checks only when debugging


def interpret(variant, grid, arguments, allocations):
    """`allocations` are the ranges of addresses that the arguments point into."""
    values = dict(variant.constants)
    for (name, kind, _), argument in zip(variant.types, arguments, strict=True):
        dtype = tl.str_to_ty(kind, None)
        values[name] = tl.tensor(theirs.TensorHandle(np.array([argument]), dtype), dtype)
    grid = (*grid, 1, 1)[:3]
    programs = list(itertools.product(*map(range, grid)))
    _shuffler.shuffle(programs)
    edges = np.array(sorted(edge for each in allocations for edge in (each.start, each.stop)), "u8")
    with ExitStack() as stack:
        stack.callback(theirs._patch_lang(interpret).restore)
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", _call))
        stack.enter_context(mock.patch.object(theirs, "_interpreter", _Memory(edges)))
        stack.enter_context(mock.patch.object(_builder, "create_dot", _dot))
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", _index))
        stack.enter_context(mock.patch.object(_builder, "options", _OPTIONS))
        _builder.set_grid_dim(*grid)
        for program in programs:
            _builder.set_grid_idx(*program)
            variant.kernel(**values)


@functools.cache
def _rewritten(function):
    return theirs.InterpretedFunction(function).rewrite()


def _call(function, *arguments, **keywords):
    return _rewritten(function.fn)(*arguments, **keywords)


def _index(tensor):
    """Triton 3.6's fails on NumPy 2.5."""
    return int(tensor.handle.data.item())


def _dot(a, b, total, *precision):
    """In double precision, since BLAS adds in an order that depends on the shape."""
    exact = a.data.astype(np.float64) @ b.data.astype(np.float64) + total.data
    return theirs.TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)


class _Memory:
    native = theirs._interpreter

    def __init__(self, edges):
        self._edges = edges

    def __getattr__(self, name):
        return getattr(self.native, name)

    def load(self, addresses, mask, other, dtype):
        self._check(addresses, mask, np.dtype(dtype).itemsize)
        return self.native.load(addresses, mask.astype(bool), other, dtype)

    def store(self, addresses, values, mask):
        self._check(addresses, mask, values.itemsize)
        return self.native.store(addresses, values, mask.astype(bool))

    def atomic_rmw(self, operation, addresses, values, mask, semantics):
        self._check(addresses, mask, values.itemsize)
        return self.native.atomic_rmw(operation, addresses, values, mask, semantics)

    def _check(self, addresses, mask, size):
        used = addresses[np.broadcast_to(mask.astype(bool), addresses.shape)]
        if used.size:
            first, last = self._edges.searchsorted([used.min(), used.max() + size - 1], "right")
            assert first == last, "an access reaches past an allocation"
            assert first % 2, "an access is outside every allocation"
