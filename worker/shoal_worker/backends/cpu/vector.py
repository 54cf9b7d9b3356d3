"""A small vector language over llvmlite, in which the kernels are written.

A kernel is a Python function that runs once, at compile time. Arithmetic on a `Value` emits an
instruction, a plain Python loop unrolls, and a loop over `Emitter.range` becomes a native loop.
No fast-math flag is ever set, so floats are added in exactly the order written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

DType = np.dtype[Any]
I8, I16, I32, I64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
U8, U16, U32 = (np.dtype(f"u{size}") for size in (1, 2, 4))
F16, F32, BOOL = np.dtype("f2"), np.dtype("f4"), np.dtype(bool)
ROUNDER = 1.5 * 2**23  # adding it to an F32 leaves the nearest integer in the low bits


def _llvm_type(dtype: DType, lanes: int = 0) -> Any:
    floats = {F16: ir.HalfType(), F32: ir.FloatType()}
    scalar = floats.get(dtype) or ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return ir.VectorType(scalar, lanes) if lanes else scalar


def _operator(**instructions: str) -> Callable[[Value, Operand], Value]:
    """An operator, from its instruction for each NumPy kind: signed, unsigned and float."""

    def apply(left: Value, right: Operand) -> Value:
        a, b = left.match(right)
        name = instructions.get(a.dtype.kind) or instructions["i"]
        return Value(a.e, getattr(a.e.builder, name)(a.ir, b.ir), a.dtype)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. Operators follow NumPy, and broadcast scalars."""

    e: Emitter
    ir: Any
    dtype: DType

    __add__ = __radd__ = _operator(i="add", f="fadd")
    __mul__ = __rmul__ = _operator(i="mul", f="fmul")
    __sub__ = _operator(i="sub", f="fsub")
    __truediv__ = _operator(f="fdiv")
    __floordiv__ = _operator(i="udiv")  # only counts and indices are divided
    __mod__ = _operator(i="urem")
    __and__ = _operator(i="and_")
    __or__ = _operator(i="or_")
    __xor__ = _operator(i="xor")
    __lshift__ = _operator(i="shl")
    __rshift__ = _operator(i="ashr", u="lshr")

    @property
    def lanes(self) -> int:
        """The vector's length; 0 for a scalar."""
        return getattr(self.ir.type, "count", 0)

    def match(self, other: Operand) -> tuple[Value, Value]:
        right = other if isinstance(other, Value) else self.e.constant(other, self.dtype)
        lanes = max(self.lanes, right.lanes)
        return self.splat(lanes), right.splat(lanes)

    def compare(self, sign: str, other: Operand) -> Value:
        a, b = self.match(other)
        name = {"i": "icmp_signed", "u": "icmp_unsigned", "f": "fcmp_ordered"}[self.dtype.kind]
        return Value(self.e, getattr(self.e.builder, name)(sign, a.ir, b.ir), BOOL)

    def __lt__(self, other: Operand) -> Value:
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare(">", other)

    def unless(self, condition: Value, other: Operand) -> Value:
        """This value, but `other` in the lanes where the condition holds."""
        a, b = self.match(other)
        return Value(self.e, self.e.builder.select(condition.ir, b.ir, a.ir), self.dtype)

    def max(self, other: Operand) -> Value:
        return self.unless(self < other, other)

    def min(self, other: Operand) -> Value:
        return self.unless(self > other, other)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        return self.view(self.dtype).take([0] * lanes)

    def take(self, indices: Iterable[int], *, beside: Value | None = None) -> Value:
        """Pick lanes. Indices past the end go on into `beside`, which has the same length."""
        mask = self.e.constant(list(indices), I32)
        shuffled = self.e.builder.shuffle_vector(self.ir, (beside or self).ir, mask.ir)
        return Value(self.e, shuffled, self.dtype)

    def join(self, other: Value) -> Value:
        return self.take(range(2 * self.lanes), beside=other)

    def split(self, parts: int) -> list[Value]:
        size = self.lanes // parts
        return [self.take(range(start, start + size)) for start in range(0, self.lanes, size)]

    def lane(self, index: int) -> Value:
        picked = self.e.builder.extract_element(self.ir, self.e.constant(index, I32).ir)
        return Value(self.e, picked, self.dtype)

    def reduce(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combine the two halves, again and again, down to `lanes`."""
        return self if self.lanes == lanes else combine(*self.split(2)).reduce(combine, lanes)

    def view(self, dtype: DType) -> Value:
        """The same bits, as a vector of another type."""
        lanes = max(self.lanes, 1) * self.dtype.itemsize // dtype.itemsize
        return Value(self.e, self.e.builder.bitcast(self.ir, _llvm_type(dtype, lanes)), dtype)

    def to(self, dtype: DType) -> Value:
        """Convert between integer types, between float types, or from integer to float."""
        wider = dtype.itemsize > self.dtype.itemsize
        if self.dtype.kind == "f":
            name = "fpext" if wider else "fptrunc"
        elif dtype.kind == "f":
            name = "sitofp"
        else:
            name = ("sext" if self.dtype.kind == "i" else "zext") if wider else "trunc"
        converted = getattr(self.e.builder, name)(self.ir, _llvm_type(dtype, self.lanes))
        return Value(self.e, converted, dtype)


Operand = Value | int | float | list[int]
Index = Value | int


@dataclass(frozen=True, eq=False)
class Array:
    """Memory. Indexing drops an axis; along the last one, which is dense, it moves the start."""

    e: Emitter
    pointer: Any
    dtype: DType
    strides: tuple[Index, ...] = ()  # in bytes, of every axis but the last

    def __getitem__(self, index: Index) -> Array:
        stride = self.strides[0] if self.strides else self.dtype.itemsize
        moved = self.e.builder.gep(self.pointer, [(self.e.index(index) * stride).ir])
        return Array(self.e, moved, self.dtype, self.strides[1:])

    def skip(self, count: Index) -> Array:
        """`self[count:]`"""
        return Array(self.e, self[count].pointer, self.dtype, self.strides)

    def view(self, dtype: DType) -> Array:
        return Array(self.e, self.pointer, dtype, self.strides)

    def load(self, index: Index = 0, lanes: int = 0) -> Value:
        loaded = self.e.builder.load(self[index]._typed(lanes), align=1)
        return Value(self.e, loaded, self.dtype)

    def store(self, index: Index, value: Value) -> None:
        self.e.builder.store(value.ir, self[index]._typed(value.lanes), align=1)

    def prefetch(self) -> None:
        """A hint, which is harmless at any address."""
        read, keep, data = (self.e.constant(flag, I32).ir for flag in (0, 3, 1))
        self.e.call_raw("llvm.prefetch.p0", ir.VoidType(), self.pointer, read, keep, data)

    def _typed(self, lanes: int) -> Any:
        return self.e.builder.bitcast(self.pointer, _llvm_type(self.dtype, lanes).as_pointer())


class Variable:
    """A value that a native loop carries from one turn to the next."""

    def __init__(self, initial: Value) -> None:
        self._e, self._dtype = initial.e, initial.dtype
        self._slot = cgutils.alloca_once_value(initial.e.builder, initial.ir)

    @property
    def value(self) -> Value:
        return Value(self._e, self._e.builder.load(self._slot), self._dtype)

    @value.setter
    def value(self, new: Value) -> None:
        self._e.builder.store(new.ir, self._slot)


class Emitter:
    """Constants, calls and control flow for the function that is being built."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def constant(self, value: float | list[int], dtype: DType, lanes: int = 0) -> Value:
        if isinstance(value, list):
            return Value(self, _llvm_type(dtype, len(value))(value), dtype)
        return Value(self, _llvm_type(dtype, lanes)([value] * lanes if lanes else value), dtype)

    def index(self, index: Index) -> Value:
        return index.to(I64) if isinstance(index, Value) else self.constant(index, I64)

    def array(self, address: Value, dtype: DType, strides: Sequence[Index] = ()) -> Array:
        pointer = self.builder.inttoptr(address.ir, ir.IntType(8).as_pointer())
        return Array(self, pointer, dtype, tuple(strides))

    def scratch(self, dtype: DType, *shape: int) -> Array:
        """Uninitialized memory on the running thread's stack."""
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(ir.IntType(8), math.prod(shape) * dtype.itemsize)
        slot.align = 64
        strides = [math.prod(shape[axis:]) * dtype.itemsize for axis in range(1, len(shape))]
        return Array(self, slot, dtype, tuple(strides))

    def call(self, name: str, dtype: DType, *values: Value) -> Value:
        """Call an LLVM intrinsic whose result has as many bits as its first operand."""
        result = values[0].view(dtype).ir.type
        return Value(self, self.call_raw(name, result, *(value.ir for value in values)), dtype)

    def call_raw(self, name: str, result: Any, *operands: Any) -> Any:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, operands)

    def range(self, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
        """A native loop. Kernels choose their own unrolling, so LLVM is told to add none."""
        builder, module = self.builder, self.builder.module
        counter, end = Variable(self.index(start)), self.index(stop)
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = counter.value
        builder.cbranch((index < end).ir, body, after)
        builder.position_at_end(body)
        yield index
        counter.value = index + step
        # A loop's metadata starts with a reference to itself.
        hints = module.add_metadata([body.name, module.add_metadata(["llvm.loop.unroll.disable"])])
        hints.operands = (hints, *hints.operands[1:])
        builder.branch(test).set_metadata("llvm.loop", hints)
        builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def cases(self, value: Value, options: Iterable[int]) -> Iterator[int]:
        """Emit the loop's body once for each option, to run where `value` equals it."""
        for option in options:
            with self.when(value.compare("==", option)):
                yield option
