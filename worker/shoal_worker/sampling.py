"""From logits to a token. A pure function of the logits, the settings and the tokens so far."""

import hashlib
import math
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal_core.messages import Sampling, Token
from shoal_worker.backends.interface import Draw, Floats

Ids = NDArray[np.integer]

COLDEST = 1e-5  # below this temperature, greedy
BUCKET = 512  # a draw picks a bucket and then a token, which spares a long running sum


class Edits(NamedTuple):
    """What bias and penalties do to some logits, in this order."""

    ids: Ids  # each once
    bias: Floats  # is added
    penalty: Floats  # divides a positive logit, and multiplies a negative one
    cost: NDArray[np.float64]  # is subtracted


def sample(rows: Floats, draw: Draw) -> Token | None:
    """The token that follows, or None if the draw's row of logits is not finite."""
    logits, settings = rows[draw.row], draw.settings
    peak = logits.max()
    if not math.isfinite(float(peak) + float(logits.min())):
        return None
    scores = _edited(logits, edits) if (edits := edits_for(draw)) else logits
    if settings.temperature < COLDEST:
        chosen = int(scores.argmax())
    else:
        weights = np.exp((scores - scores.max()) * np.float32(1 / settings.temperature))
        draws = uniforms_for(draw)
        kept = _candidates(weights, settings)
        chosen = _draw(weights, draws) if kept is None else int(kept[_draw(weights[kept], draws)])
    if settings.top_logprobs is None:
        return Token(chosen)
    normalizer = float(peak) + float(np.log(np.exp(logits - peak).sum()))
    top = sorted(_best(logits, settings.top_logprobs).tolist(), key=lambda id: -logits[id])
    ranked = [(id, float(logits[id]) - normalizer) for id in top]
    return Token(chosen, float(logits[chosen]) - normalizer, ranked)


def edits_for(draw: Draw) -> Edits | None:
    settings, tokens = draw.settings, draw.tokens
    repeats = settings.repeat_penalty != 1 and settings.repeat_last_n != 0
    counts = settings.presence_penalty or settings.frequency_penalty
    if not (settings.logit_bias or repeats or counts):
        return None
    window = len(tokens) if settings.repeat_last_n < 0 else settings.repeat_last_n
    biased = np.array(list(settings.logit_bias), np.int32)
    seen = np.array(tokens[-window:] if repeats else (), np.int32)
    own = np.array(tokens[len(tokens) - draw.emitted :] if counts else (), np.int32)
    # In time that is linear: a window may be a whole context, and this runs for every token.
    everything = np.concatenate([biased, seen, own])
    present = np.zeros(everything.max(initial=0) + 1, bool)
    present[everything] = True
    ids, place = np.flatnonzero(present), np.empty(len(present), np.int32)
    place[ids] = np.arange(len(ids))
    bias, penalty = np.zeros(len(ids), np.float32), np.ones(len(ids), np.float32)
    bias[place[biased]] = list(settings.logit_bias.values())
    penalty[place[seen]] = settings.repeat_penalty
    times = np.bincount(place[own], minlength=len(ids))
    cost = settings.presence_penalty * (times > 0) + settings.frequency_penalty * times
    return Edits(ids, bias, penalty, cost.astype(np.float64))


def uniforms_for(draw: Draw) -> tuple[float, float]:
    """Keyed, not drawn from a stream: there is no generator state to lose or to share."""
    key = f"{draw.settings.seed} {draw.settings.choice} {draw.emitted}".encode()
    first, second = struct.unpack("<QQ", hashlib.blake2b(key, digest_size=16).digest())
    return (first >> 16) / 2**48, (second >> 16) / 2**48


def _edited(logits: Floats, edits: Edits) -> Floats:
    scores, some = logits.copy(), logits[edits.ids] + edits.bias
    scores[edits.ids] = np.where(some > 0, some / edits.penalty, some * edits.penalty) - edits.cost
    return scores


def _candidates(weights: Floats, settings: Sampling) -> Ids | None:
    """The ids that pass top_k, then top_p, then min_p, in order of id. None stands for all."""
    kept = _best(weights, settings.top_k) if 0 < settings.top_k < len(weights) else None
    if settings.top_p < 1:
        pool = weights if kept is None else weights[kept]
        mass = float(pool.sum())
        # All that is lighter than this could not make up the tail, and need not be sorted.
        likely = np.flatnonzero(pool >= (1 - settings.top_p) * mass / len(pool) / 2)
        running = np.sort(pool[likely])[::-1].cumsum(dtype=np.float64)
        count = int(running.searchsorted(settings.top_p * mass)) + 1
        nucleus = likely[_best(pool[likely], count)]
        kept = nucleus if kept is None else kept[nucleus]
    if settings.min_p > 0:  # the heaviest weighs 1
        passing = weights >= settings.min_p
        kept = np.flatnonzero(passing) if kept is None else kept[passing[kept]]
    return kept


def _best(values: Floats, count: int) -> Ids:
    """The indices of the `count` largest values, ascending. Ties go to the lower index."""
    if not 0 < count < len(values):
        return np.arange(min(count, len(values)))
    cutoff = np.partition(values, -count)[-count]
    indices = np.flatnonzero(values >= cutoff)
    ties = np.flatnonzero(values[indices] == cutoff)
    return np.delete(indices, ties[len(ties) - (len(indices) - count) :])


def _draw(weights: Floats, uniforms: tuple[float, float]) -> int:
    def pick(among: Floats, uniform: float) -> int:
        running = among.cumsum(dtype=np.float64)
        return int(running.searchsorted(uniform * running[-1], side="right"))

    buckets = np.add.reduceat(weights, np.arange(0, len(weights), BUCKET))
    start = pick(buckets, uniforms[0]) * BUCKET
    return start + pick(weights[start : start + BUCKET], uniforms[1])
