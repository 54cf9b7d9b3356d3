"""Kernels that work on one token's row at a time. Rows are padded to whole vectors."""

import math

from shoal_worker.backends.cpu.isa import Isa
from shoal_worker.backends.cpu.jit import Piece
from shoal_worker.backends.cpu.vector import F32, I32, ROUNDER, Array, Value, Variable

_NEGLIGIBLE = -60.0  # below it, exp is 0: far under a float's precision, yet never subnormal


def exp(isa: Isa, x: Value) -> Value:
    """e**x for x <= 0, to about one part in 10**7. Exactly 1 at 0, and NaN for NaN."""
    bounded = x.max(_NEGLIGIBLE)
    rounded = bounded * math.log2(math.e) + ROUNDER
    twos = rounded - ROUNDER
    # ln 2 in two parts, of which the first has so few bits that its product is exact.
    rest = isa.fma(twos, 355 / 512 - math.log(2), isa.fma(twos, -355 / 512, bounded))
    series = x.e.constant(1 / math.factorial(6), F32, x.lanes)
    for power in reversed(range(6)):
        series = isa.fma(series, rest, 1 / math.factorial(power))
    return (series * ((rounded.view(I32) + 127) << 23).view(F32)).unless(x < _NEGLIGIBLE, 0.0)


def inverse_rms(squares: Value, count: Value | float, epsilon: Value) -> Value:
    mean = squares.reduce(Value.__add__) / count + epsilon
    return mean.e.constant(1.0, F32, 1) / mean.e.call("llvm.sqrt.v1f32", F32, mean)


def rms_norm(p: Piece, x: Array, weight: Array, out: Array, width: Value, epsilon: Value) -> None:
    e, lanes = p.e, p.isa.lanes
    lane = e.constant(list(range(lanes)), I32)
    for token in p.each():
        squares = Variable(e.constant(0.0, F32, lanes))
        for i in e.range(0, width, lanes):
            values = x[token].load(i, lanes).unless(lane > (width - i - 1).to(I32), 0.0)
            squares.value = p.isa.fma(values, values, squares.value)
        scale = inverse_rms(squares.value, width.to(F32), epsilon)
        for i in e.range(0, width, lanes):
            out[token].store(i, x[token].load(i, lanes) * scale * weight.load(i, lanes))


def swiglu(p: Piece, x: Array, out: Array, width: Value) -> None:
    lanes = p.isa.lanes
    for token in p.each():
        for i in p.e.range(0, width, lanes):
            gate, up = x[token].load(i, lanes), x[token].load(width + i, lanes)
            small = exp(p.isa, (gate.view(I32) | -(2**31)).view(F32))  # e**-|gate|
            sigmoid = small.unless(gate > 0.0, 1.0) / (small + 1.0)
            out[token].store(i, gate * sigmoid * up)


def gather(p: Piece, x: Array, rows: Array, out: Array, width: Value) -> None:
    for item in p.each():
        for i in p.e.range(0, width, p.isa.lanes):
            out[item].store(i, x[rows.load(item)].load(i, p.isa.lanes))
