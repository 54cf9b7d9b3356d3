"""How weights lie in memory, and how each GGUF type is read on the way there.

A matrix is cut into *strips* of rows. Within a strip the rows are interleaved, so that one vector
load brings the same few inputs of many rows. A dot product then never sums across lanes, and each
output adds its terms in one order whatever the batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from gguf import GGMLQuantizationType as Type

from shoal_worker.backends.cpu.vector import F32, I32, U8, U16, U32, Array, DType, Index, Value

LoadWord = Callable[[int], Value]


def _union(a: Value, b: Value) -> Value:
    return a | b


@dataclass(frozen=True)
class Planes:
    """`count` values of `bits` bits, in 32-bit words from `start` on.

    Six bits are a plane of four and a plane of two. Each byte of a word holds the same bits of
    one value from several quads, so a shift and a mask give a whole quad.
    """

    bits: int
    count: int
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.bits * self.count // 32

    def _planes(self) -> Iterator[tuple[int, int, int]]:
        """Each plane's width, lowest bit and first word."""
        low = 0
        for width in (8, 4, 2, 1):
            if self.bits & width:
                yield width, low, self.start + low * self.count // 32
                low += width

    def pack(self, values: Value) -> Iterator[Value]:
        """One row's words, in order."""
        for width, low, _ in self._planes():
            part, quads = (values >> low) & (2**width - 1), 8 // width
            firsts = [i for i in range(self.count) if i // 4 % quads == 0]
            shifted = (part.take(i + 4 * q for i in firsts) << (width * q) for q in range(quads))
            words = reduce(_union, shifted).view(U32)
            yield from (words.lane(i) for i in range(words.lanes))

    def quad(self, load: LoadWord, index: int) -> Value:
        """Values `4 * index` and the next three, a byte each, for as many rows as `load` gives."""
        parts: list[Value] = []
        for width, low, first in self._planes():
            word, slot = divmod(index, 8 // width)
            shift = slot * width - low
            bits = load(first + word) >> shift if shift >= 0 else load(first + word) << -shift
            parts.append(bits & (((2**width - 1) << low) * 0x01010101))
        return reduce(_union, parts)


@dataclass(frozen=True)
class Quantized:
    """weight = d * scale * (quant - offset) - dmin * minimum.

    A *block* of inputs shares d and, if there is no offset, dmin: two F16 values. Where it has
    several *groups*, each has a small integer scale and minimum; otherwise both are 1. For each
    block, a strip holds all its rows' first word, their second and so on, and then d and dmin.
    """

    bits: int
    offset: int
    block: int = 32
    group: int = 32
    scale_bits: int = 0

    @property
    def groups(self) -> int:
        return self.block // self.group

    @property
    def has_minimum(self) -> bool:
        return self.offset == 0

    @property
    def quants(self) -> Planes:
        return Planes(self.bits, self.block)

    @property
    def scales(self) -> Planes:
        """The groups' scales, then their minimums."""
        return Planes(self.scale_bits, self.groups * (1 + self.has_minimum), self.quants.stop)

    @property
    def size(self) -> int:
        """Bytes for one block of one row, which is what GGUF spends too."""
        return 4 * self.scales.stop + 2 * (1 + self.has_minimum)

    def words(self, block: Array, strip: int, row: Index, lanes: int) -> LoadWord:
        return lambda word: block.view(U32).load(row + word * strip, lanes)

    def halves(self, block: Array, strip: int, which: int) -> Array:
        """The rows' d (0) or dmin (1)."""
        return block.view(U16)[(2 * self.scales.stop + which) * strip]

    def scale(self, load: LoadWord, index: int) -> Value:
        """One of `scales`, as a signed 32-bit integer."""
        quad = self.scales.quad(load, index // 4).view(I32)
        return (quad << (24 - 8 * (index % 4))) >> 24


@dataclass(frozen=True)
class Floats:
    """For each input, a strip holds that weight of all its rows."""

    dtype: DType
    brain: bool = False  # BF16, the upper half of an F32
    block: int = 1

    @property
    def size(self) -> int:
        return self.dtype.itemsize


Layout = Quantized | Floats
HALVES = Floats(U16)
_ADDED_MINIMUM = [0, 0x8000]  # for the types that add their minimum: flips the sign of dmin


@dataclass(frozen=True)
class Block:
    """One GGUF block taken apart: a byte for each quant and scale, and the F16 bits."""

    quants: Value
    halves: Value
    scales: Value | None = None


def _fields(raw: Array, size: int, bits: int, run: int) -> Value:
    """GGUF's packing: `run` bytes hold `run` values in their lowest bits, then the next `run`."""
    per_run = run * 8 // bits
    values = range(size * 8 // bits)
    spread = raw.load(0, size).take(i // per_run * run + i % run for i in values)
    return (spread >> [i % per_run // run * bits for i in values]) & ((1 << bits) - 1)


def _halves(raw: Array, count: int) -> Value:
    return raw.view(U16).load(0, count)


def _scales_and_minimums(raw: Array) -> Value:
    scales, minimums, shared = (raw.load(start, 4) for start in (0, 4, 8))
    late_scales = (shared & 15) | ((scales >> 6) << 4)
    late_minimums = (shared >> 4) | ((minimums >> 6) << 4)
    return (scales & 63).join(late_scales).join((minimums & 63).join(late_minimums))


def _q4_0(raw: Array) -> Block:
    return Block(_fields(raw[2], 16, 4, run=16), _halves(raw, 1))


def _q5_0(raw: Array) -> Block:
    quants = _fields(raw[6], 16, 4, run=16) | (_fields(raw[2], 4, 1, run=1) << 4)
    return Block(quants, _halves(raw, 1))


def _q4_1(raw: Array) -> Block:
    return Block(_fields(raw[4], 16, 4, run=16), _halves(raw, 2) ^ _ADDED_MINIMUM)


def _q5_1(raw: Array) -> Block:
    quants = _fields(raw[8], 16, 4, run=16) | (_fields(raw[4], 4, 1, run=1) << 4)
    return Block(quants, _halves(raw, 2) ^ _ADDED_MINIMUM)


def _q8_0(raw: Array) -> Block:
    return Block(raw.view(U8).load(2, 32) ^ 128, _halves(raw, 1))


def _q4_k(raw: Array) -> Block:
    return Block(_fields(raw[16], 128, 4, run=32), _halves(raw, 2), _scales_and_minimums(raw[4]))


def _q5_k(raw: Array) -> Block:
    quants = _fields(raw[48], 128, 4, run=32) | (_fields(raw[16], 32, 1, run=32) << 4)
    return Block(quants, _halves(raw, 2), _scales_and_minimums(raw[4]))


def _q6_k(raw: Array) -> Block:
    quants = _fields(raw, 128, 4, run=64) | (_fields(raw[128], 64, 2, run=32) << 4)
    return Block(quants, _halves(raw[208], 1), raw.load(192, 16))


LAYOUTS: dict[Type, Layout] = {
    Type.F32: Floats(F32),
    Type.F16: HALVES,
    Type.BF16: Floats(U16, brain=True),
    Type.Q4_0: Quantized(bits=4, offset=8),
    Type.Q5_0: Quantized(bits=5, offset=16),
    Type.Q4_1: Quantized(bits=4, offset=0),
    Type.Q5_1: Quantized(bits=5, offset=0),
    Type.Q8_0: Quantized(bits=8, offset=128),
    Type.Q4_K: Quantized(bits=4, offset=0, block=256, scale_bits=6),
    Type.Q5_K: Quantized(bits=5, offset=0, block=256, scale_bits=6),
    Type.Q6_K: Quantized(bits=6, offset=32, block=256, group=16, scale_bits=8),
}
READERS: dict[Type, Callable[[Array], Block]] = {
    Type.Q4_0: _q4_0,
    Type.Q5_0: _q5_0,
    Type.Q4_1: _q4_1,
    Type.Q5_1: _q5_1,
    Type.Q8_0: _q8_0,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
}
