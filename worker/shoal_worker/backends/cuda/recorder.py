"""`Ops` that compute nothing: they plan each operation's buffers, and note its kernel calls."""

import functools
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from triton import next_power_of_2

from shoal_core.modelfile import Tensor
from shoal_worker.backends.batch import Batch, Extent, segments_for
from shoal_worker.backends.cuda.kernels import attention, matmul, rowwise, weights
from shoal_worker.backends.cuda.layouts import STEP
from shoal_worker.backends.cuda.matrices import TALLEST, Matrices, Matrix
from shoal_worker.backends.cuda.plan import Argument, Buffer, Call, Grid, Part, Plan, Shape, cdiv
from shoal_worker.backends.interface import Attention, Capacity, Linear, Norm, Rotation
from shoal_worker.cache.kinds import BLOCK_TOKENS


class Tile(NamedTuple):
    """A variant of the matmul. Its results are the same as every other's, so it is free to tune."""

    counts: range  # of a step's tokens
    tokens: int
    rows: int  # 16 for each warp
    stages: int
    folds: bool = False


TILES = (
    Tile(range(1, 17), tokens=16, rows=64, stages=4),
    Tile(range(17, 33), tokens=32, rows=128, stages=4),
    Tile(range(33, 65), tokens=64, rows=128, stages=4),
    Tile(range(65, 257), tokens=128, rows=128, stages=4),
    Tile(range(257, 1 << 31), tokens=128, rows=128, stages=4, folds=True),
)
# These two fix the order of a matrix's sums, so they must not depend on the GPU or on a step.
_PROGRAMS = 448  # that a matmul of one token should have: three or four for each SM of an H100
_SHORTEST_SEGMENT = 4  # steps

_SPARE_SLOTS = 4096  # for partials of attention: enough to spread a million positions
_WAVE = 256  # programs of `attend` that an H100 runs at once
_QUERY_ROWS, _HEADS_AT_ONCE = 64, 4


@dataclass(frozen=True, eq=False)
class Stored:
    """Activations in a buffer, which later operations reuse once the model lets go of them."""

    buffer: Buffer  # [row, column]: F32, or F16 in whole steps and padded with zeros
    width: int
    extent: Extent
    scales: Buffer | None = None  # of F16 rows; None stands for ones


@dataclass(frozen=True, eq=False)
class Pending:
    """A row operation that waits for its user, so that it can round for a matmul as it goes."""

    source: Stored
    width: int
    extent: Extent
    operation: str = "copy"
    weight: Buffer | None = None
    epsilon: float = 0.0


Rows = Stored | Pending


class Recorder:
    def __init__(self, capacity: Capacity) -> None:
        self.plan, self._capacity = Plan(), capacity
        self.calls: list[Call] = []
        self.attentions: list[Attention] = []
        self.matrices = Matrices(self.plan)
        spare = min(capacity.sequences * segments_for(capacity.context), _SPARE_SLOTS)
        self.batch = Batch(capacity, spare)
        self.inputs = self.plan.buffer(self.batch.words.shape, np.int32)
        self.chosen = self.plan.buffer([capacity.sequences], np.int32)  # by row, for `embed`
        self._most = {Extent.TOKENS: capacity.step_tokens, Extent.OUTPUTS: capacity.sequences}
        self._ones = self.plan.constant(np.ones(max(self._most.values()), np.float32))
        self._spare: defaultdict[object, list[tuple[Buffer, Buffer | None]]] = defaultdict(list)
        # Layers share what they have in common.
        self._turns = functools.cache(self._tabulate)
        self._shared = functools.cache(lambda use, dtype, *shape: self.plan.buffer(shape, dtype))

    def embed(self, table: Tensor) -> Rows:
        matrix, out = self.matrices.get((table,)), self._rows(table.shape[1], Extent.TOKENS)
        steps = math.gcd(matrix.steps, 8)
        self._add(
            weights.embed,
            lambda shape: (shape.tokens, matrix.steps // steps),
            *(self._input(self.batch.tokens), self.chosen, matrix.words, out.buffer),
            *(out.width, matrix.steps, weights.MAGIC),
            LAYOUT=matrix.layout,
            STEPS=steps,
            warps=steps,
        )
        return out

    def rms_norm(self, x: Rows, norm: Norm) -> Rows:
        weight = self.plan.constant(norm.weight)
        return Pending(self._stored(x), x.width, x.extent, "rms_norm", weight, norm.epsilon)

    def swiglu(self, gate_and_up: Rows) -> Rows:
        source = self._stored(gate_and_up)
        return Pending(source, source.width // 2, source.extent, "swiglu")

    def outputs(self, x: Rows) -> Rows:
        return Pending(self._stored(x), x.width, Extent.OUTPUTS, "pick")

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows:
        operand, added = self._as(np.float16, x), residual and self.floats(residual)
        out = self._rows(layer.outputs, x.extent)
        zeros = self._shared("zeros", np.float32, out.width)
        bias = zeros if layer.bias is None else self.plan.constant(layer.bias)
        column = 0
        for _, group in itertools.groupby(layer.weights, lambda weight: weight.type):
            matrix = self.matrices.get(tuple(group))
            self._multiply(operand, matrix, bias, added.buffer if added else zeros, out, column)
            column += matrix.rows
        return out

    def attention(self, qkv: Rows, layer: Attention) -> Rows:
        self.attentions.append(layer)
        source, batch, heads, cached = self.floats(qkv), self.batch, layer.heads, layer.cached_size
        blocks = self._capacity.blocks[layer.state.kind]
        cache = self.plan.buffer([blocks, layer.kv_heads, 2, BLOCK_TOKENS, cached], np.float16)
        queries = self._shared(layer.head_size, np.float16, len(batch.tokens), heads, cached)
        sums = self._shared("sums", np.float32, batch.slots, heads, cached)
        totals = self._shared("totals", np.float32, batch.slots, heads, 2)
        out = self._rows(heads * layer.head_size, Extent.TOKENS, np.float16, scaled=False)
        norms = [norm for norm in (layer.query_norm, layer.key_norm) if norm]
        dims, extents = next_power_of_2(cached), self._input(batch.extents)
        add = functools.partial(self._add, HEADS=heads, CACHED=cached, DIMS=dims)

        add(
            attention.store,
            lambda shape: (shape.tokens, cdiv(heads + 2 * layer.kv_heads, 2 * _HEADS_AT_ONCE)),
            *(extents, self._input(batch.places), source.buffer, self._turns(layer.rotation)),
            self.plan.constant(np.stack([norm.weight for norm in norms])) if norms else None,
            *(queries, cache, norms[0].epsilon if norms else 0.0),
            KV_HEADS=layer.kv_heads,
            SIZE=layer.head_size,
            PAIRS=len(layer.rotation.frequencies),
            ADJACENT=layer.rotation.adjacent,
            TILE=2 * _HEADS_AT_ONCE,
        )
        add(
            attention.attend,
            functools.partial(_attend_grid, layer, segments_for(self._capacity.context)),
            *(extents, self._input(batch.tasks), self._input(batch.tables), queries, cache),
            *(sums, totals, layer.scale * math.log2(math.e)),
            KV_HEADS=layer.kv_heads,
            ROWS=_QUERY_ROWS,
            KEYS=64 if dims <= 128 else 32,
            warps=4 if dims <= 128 else 8,
            stages=5,  # a load through the block table takes two, so one tile is in flight
        )
        add(
            attention.merge,
            lambda shape: (shape.tokens, cdiv(heads, _HEADS_AT_ONCE)),
            *(extents, self._input(batch.sources), sums, totals, out.buffer, out.buffer.shape[1]),
            SIZE=layer.head_size,
            TILE=_HEADS_AT_ONCE,
        )
        return out

    def floats(self, x: Rows) -> Stored:
        return self._as(np.float32, x)

    def _multiply(
        self, x: Stored, matrix: Matrix, bias: Buffer, added: Buffer, out: Stored, column: int
    ) -> None:
        padded, extent = cdiv(matrix.rows, TALLEST) * TALLEST, x.extent
        wanted = cdiv(_PROGRAMS, padded // TILES[0].rows)
        length = max(cdiv(matrix.steps, wanted), _SHORTEST_SEGMENT)
        segments = cdiv(matrix.steps, length)
        # One buffer has room for the partials of any matrix: the taller, the fewer its segments.
        room = min(TILES[-1].counts.start, max(self._most.values())) * 2 * _PROGRAMS * TILES[0].rows
        partials = self._shared("partials", np.float32, room)
        arrivals = self._shared("arrivals", np.int32, _PROGRAMS * TILES[-1].counts.start)

        def grid(tile: Tile, shape: Shape) -> Grid:
            count = shape.rows(extent)
            return cdiv(count, tile.tokens), padded // tile.rows, 1 if tile.folds else segments

        for tile in (tile for tile in TILES if tile.counts.start <= self._most[extent]):
            self._add(
                matmul.matmul,
                functools.partial(grid, tile),
                *(x.buffer, x.scales or self._ones, matrix.words, bias, added, out.buffer),
                *(partials, arrivals, matrix.rows, column, out.width),
                *(out.width if len(added.shape) > 1 else 0, matrix.steps, length, weights.MAGIC),
                LAYOUT=matrix.layout,
                ROWS=tile.rows,
                TOKENS=tile.tokens,
                FOLDS=tile.folds,
                extent=extent,
                counts=tile.counts,
                counted=True,
                warps=tile.rows // 16,
                stages=tile.stages,
            )

    def _stored(self, x: Rows) -> Stored:
        return x if isinstance(x, Stored) else self.floats(x)

    def _as(self, dtype: DTypeLike, x: Rows) -> Stored:
        if isinstance(x, Stored):
            if x.buffer.dtype == dtype:
                return x
            x = Pending(x, x.width, x.extent)
        out = self._rows(x.width, x.extent, dtype, scaled=dtype == np.float16)
        columns, extent, source = next_power_of_2(x.width), x.extent, x.source.buffer
        self._add(
            rowwise.rowwise,
            lambda shape: (shape.rows(extent),),
            *(source, self._input(self.batch.outputs), x.weight, out.buffer, out.scales),
            *(x.width, source.shape[1], out.buffer.shape[1], x.epsilon),
            OPERATION=x.operation,
            COLUMNS=columns,
            extent=extent,
            warps=min(max(columns // 512, 1), 16),
        )
        return out

    def _rows(
        self, width: int, extent: Extent, dtype: DTypeLike = np.float32, scaled: bool = False
    ) -> Stored:
        count = self._most[extent]
        if not (spare := self._spare[width, count, dtype, scaled]):
            columns = cdiv(width, STEP) * STEP if dtype == np.float16 else width
            scales = self.plan.buffer([count], np.float32) if scaled else None
            spare.append((self.plan.buffer([count, columns], dtype), scales))
        buffer, scales = spare.pop()
        rows = Stored(buffer, width, extent, scales)
        weakref.finalize(rows, spare.append, (buffer, scales))
        return rows

    def _add(
        self, kernel: Any, grid: Callable[[Shape], Grid], *arguments: Argument, **options: Any
    ) -> None:
        self.calls.append(self.plan.call(kernel, grid, *arguments, **options))

    def _input(self, array: NDArray[np.int32]) -> Part:
        return Part(self.inputs, (array.ctypes.data - self.batch.words.ctypes.data) // 4)

    def _tabulate(self, rotation: Rotation) -> Buffer:
        shape = self._capacity.context, 2, len(rotation.frequencies)
        return self.plan.buffer(shape, np.float32, lambda: rotation.tabulate(np.empty(shape, "f4")))


def _attend_grid(layer: Attention, segments: int, shape: Shape) -> Grid:
    group = layer.heads // layer.kv_heads
    if shape.tasks is None:  # a graph, whose sequences have a token each
        tasks = min(shape.tokens * segments, cdiv(_WAVE, layer.kv_heads))
        return cdiv(group, _QUERY_ROWS), layer.kv_heads, tasks
    return cdiv(min(shape.tokens, BLOCK_TOKENS) * group, _QUERY_ROWS), layer.kv_heads, shape.tasks
