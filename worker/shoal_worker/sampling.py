"""From logits to a token. A pure function of the logits, the settings and the tokens so far."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from shoal_core.messages import Sampling, Token
from shoal_worker.backends.interface import Floats

Ids = NDArray[np.integer]

_COLDEST = 1e-5  # below this temperature, greedy
_BUCKET = 512  # a draw picks a bucket and then a token, which spares a long running sum


def sample(logits: Floats, settings: Sampling, tokens: Ids, emitted: int) -> Token:
    """The token after `tokens`, of which the last `emitted` are the model's own."""
    scores = _adjusted(logits, settings, tokens, emitted)
    if settings.temperature < _COLDEST:
        chosen = int(scores.argmax())
    else:
        weights = np.exp((scores - scores.max()) * np.float32(1 / settings.temperature))
        draws = _uniforms(settings, emitted)
        kept = _candidates(weights, settings)
        chosen = _draw(weights, draws) if kept is None else int(kept[_draw(weights[kept], draws)])
    if settings.top_logprobs is None:
        return Token(chosen)
    peak = logits.max()
    normalizer = float(peak) + float(np.log(np.exp(logits - peak).sum()))
    top = sorted(_best(logits, settings.top_logprobs).tolist(), key=lambda id: -logits[id])
    ranked = [(id, float(logits[id]) - normalizer) for id in top]
    return Token(chosen, float(logits[chosen]) - normalizer, ranked)


def _adjusted(logits: Floats, settings: Sampling, tokens: Ids, emitted: int) -> Floats:
    repeats = settings.repeat_penalty != 1 and settings.repeat_last_n != 0
    counts = settings.presence_penalty or settings.frequency_penalty
    if not (settings.logit_bias or repeats or counts):
        return logits
    scores = logits.copy()
    scores[list(settings.logit_bias)] += np.array(list(settings.logit_bias.values()), np.float32)
    if repeats:
        seen = tokens if settings.repeat_last_n < 0 else tokens[-settings.repeat_last_n :]
        penalty = np.float32(settings.repeat_penalty)
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if counts:
        ids, times = np.unique(tokens[len(tokens) - emitted :], return_counts=True)
        scores[ids] -= settings.presence_penalty + settings.frequency_penalty * times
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


def _uniforms(settings: Sampling, emitted: int) -> tuple[float, float]:
    """Keyed, not drawn from a stream: there is no generator state to lose or to share."""
    key = f"{settings.seed} {settings.choice} {emitted}".encode()
    first, second = struct.unpack("<QQ", hashlib.blake2b(key, digest_size=16).digest())
    return (first >> 16) / 2**48, (second >> 16) / 2**48


def _draw(weights: Floats, uniforms: tuple[float, float]) -> int:
    def pick(among: Floats, uniform: float) -> int:
        running = among.cumsum(dtype=np.float64)
        return int(running.searchsorted(uniform * running[-1], side="right"))

    buckets = np.add.reduceat(weights, np.arange(0, len(weights), _BUCKET))
    start = pick(buckets, uniforms[0]) * _BUCKET
    return start + pick(weights[start : start + _BUCKET], uniforms[1])
