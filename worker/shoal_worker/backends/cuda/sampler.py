"""The host's part in sampling on the GPU: settings go there, and tokens come back."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from triton import next_power_of_2

from shoal_core.messages import MAX_TOP_LOGPROBS, Token
from shoal_worker.backends.cuda.executor import Executor, Sender
from shoal_worker.backends.cuda.kernels import sampling as kernels
from shoal_worker.backends.cuda.plan import Buffer, Plan, Shape, cdiv
from shoal_worker.backends.interface import Draw, Sampled
from shoal_worker.sampling import BUCKET, COLDEST, Edit, How, edits_for, uniforms_for

_SLOTS = next_power_of_2(1 + MAX_TOP_LOGPROBS)  # of a draw's results
_EDITS = 1 << 17  # that are sent at a time
_TILE, _WARPS = 1024, 16


class Sampler:
    def __init__(self, plan: Plan, logits: Buffer, chosen: Buffer) -> None:
        (most,), size = chosen.shape, logits.shape[1]
        self._size, self._stride = size, size + kernels.LANES.value
        self._settings = settings = plan.buffer([most, kernels.SETTINGS.value], np.float64)
        self._edits = plan.buffer([_EDITS, 4], np.float64)
        self._results = results = plan.buffer([most, _SLOTS, 2], np.float64)
        lists = plan.buffer([most, self._stride], np.int64)
        buckets = next_power_of_2(max(cdiv(size, BUCKET), kernels.LANES.value // BUCKET))

        def each(shape: Shape) -> tuple[int]:
            return (shape.tokens,)

        def tiles(shape: Shape) -> tuple[int, int]:
            return cdiv(size, _TILE), shape.tokens

        self._calls = (
            plan.call(kernels.enlist, tiles, settings, logits, lists, size, TILE=_TILE),
            plan.call(
                kernels.rank, each, settings, lists, results, size, SLOTS=_SLOTS, warps=_WARPS
            ),
            plan.call(
                kernels.edit,
                lambda shape: (cdiv(shape.tokens, _TILE),),
                *(self._edits, lists),
                TILE=_TILE,
                counted=True,
            ),
            plan.call(
                kernels.choose,
                each,
                *(settings, logits, lists, results, chosen, size),
                SLOTS=_SLOTS,
                BUCKETS=buckets,
                warps=_WARPS,
            ),
        )

    def bind(self, executor: Executor) -> Callable[[Sequence[Draw]], Sampled]:
        enlist, rank, edit, choose = (executor.bind([call]) for call in self._calls)
        settings, edits = Sender(executor, self._settings.size), Sender(executor, self._edits.size)
        receive = executor.receiver(self._results)

        def sample(draws: Sequence[Draw]) -> Sampled:
            shape = Shape(len(draws), 0)
            settings.send(self._settings, np.array([*map(_settings, draws)], np.float64))
            enlist(shape)
            if any(draw.settings.top_logprobs is not None for draw in draws):
                rank(shape)
                enlist(shape)
            changes = self._changes(draws)
            for start in range(0, len(changes), _EDITS):
                edits.send(self._edits, some := changes[start : start + _EDITS])
                edit(Shape(len(some), 0))
            choose(shape)
            results = receive(len(draws))
            return lambda: [self._token(*pair) for pair in zip(draws, results(), strict=True)]

        return sample

    def _changes(self, draws: Sequence[Draw]) -> NDArray[np.float64]:
        parts = [
            _merged(edits, index * self._stride)
            for index, edits in enumerate(map(edits_for, draws))
            if edits
        ]
        return np.concatenate([np.empty((0, 4)), *parts])

    def _token(self, draw: Draw, results: NDArray[np.float64]) -> Token | None:
        id, wanted = int(results[0, 0]), draw.settings.top_logprobs
        if id < 0:
            return None
        if wanted is None:
            return Token(id)
        (_, logprob), *top = results[: 1 + min(wanted, self._size)].tolist()
        top.sort(key=lambda pair: -pair[1])
        return Token(id, logprob, [(int(id), logprob) for id, logprob in top])


def _merged(edits: list[Edit], start: int) -> NDArray[np.float64]:
    """A row for each token that is edited, so that one launch does it all, in any order."""
    everything = np.concatenate([edit.ids for edit in edits])
    present = np.zeros(everything.max() + 1, bool)  # not a sort: a window may be a whole context
    present[everything] = True
    ids, row = np.flatnonzero(present), np.empty(len(present), np.int32)
    row[ids] = np.arange(len(ids))
    rows = np.zeros((len(ids), 1 + len(How)))
    rows[:, 0], rows[:, 1 + How.SCALE] = start + ids, 1
    for how, some, amounts in edits:
        rows[row[some], 1 + how] = amounts
    return rows


def _settings(draw: Draw) -> tuple[float, ...]:
    """In the order that `kernels.sampling` names."""
    settings = draw.settings
    heat = 0.0 if settings.temperature < COLDEST else 1 / settings.temperature
    ranks = -1 if settings.top_logprobs is None else settings.top_logprobs
    if ranks > MAX_TOP_LOGPROBS:
        raise ValueError(f"{ranks} alternatives are wanted; the limit is {MAX_TOP_LOGPROBS}")
    filters = settings.top_k, settings.top_p, settings.min_p
    return draw.row, heat, *filters, ranks, *uniforms_for(draw)
