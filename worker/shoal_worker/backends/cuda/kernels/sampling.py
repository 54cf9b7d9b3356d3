"""`shoal_worker.sampling` on the GPU, so that only tokens and their alternatives cross to the host.

A draw works on a list of *keys*: 64-bit integers in the order of their scores, with ties going to
the lower id. No two are equal, so every filter is a cutoff, and needs no sorting. A list stays in
order of id. One program does all that touches a list's length, with barriers between its passes.
"""

import triton
import triton.language as tl

from shoal_worker import sampling

# A draw's settings, as F64. HEAT is 1 / temperature, or 0 if greedy; RANKS is -1 for no logprobs.
ROW, HEAT, TOP_K, TOP_P, MIN_P, RANKS, UNIFORMS, SETTINGS = map(tl.constexpr, [*range(7), 8])
LANES = tl.constexpr(4096)  # a pass takes this many keys at a time; a list has as many spare
_BUCKET = tl.constexpr(sampling.BUCKET)
_ID = tl.constexpr(2**24 - 1)
_NONE = tl.constexpr(-(2**55))  # below every key
_POISON = tl.constexpr(2**55)  # above every key: it stands for a logit that is not finite


@triton.jit
def enlist(
    settings: tl.tensor, logits: tl.tensor, lists: tl.tensor, size: tl.tensor, TILE: tl.constexpr
) -> None:
    draw, id = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    row = tl.load(settings + draw * SETTINGS + ROW).to(tl.int32)
    scores = tl.load(logits + row * size + id, mask=id < size, other=0.0)
    keys = tl.where(tl.abs(scores) < float("inf"), _key(scores, id), _POISON)
    tl.store(lists + draw * (size + LANES) + id, keys, mask=id < size)


@triton.jit
def rank(
    settings: tl.tensor, lists: tl.tensor, results: tl.tensor, size: tl.tensor, SLOTS: tl.constexpr
) -> None:
    """Note the normalizer of log-probabilities, and the likeliest tokens. It uses the list up."""
    draw = tl.program_id(0)
    wanted = tl.load(settings + draw * SETTINGS + RANKS).to(tl.int32)
    keys, results = lists + draw * (size + LANES), results + draw * 2 * SLOTS
    if wanted < 0:
        return
    best = _lane_bests(keys, size)
    if best == _POISON:
        return
    _, mass = _weigh(keys, size, _NONE, best, 1.0)
    normalizer = _score(best).to(tl.float64) + tl.log(mass).to(tl.float64)
    tl.store(results + 1, normalizer)
    if wanted > 0:
        slot = tl.arange(0, SLOTS)
        found = (slot > 0) & (slot <= _keep_best(keys, size, wanted, best))
        top = tl.load(keys + slot - 1, mask=found, other=0)
        tl.store(results + 2 * slot, ~top & _ID, mask=found)
        tl.store(results + 2 * slot + 1, _score(top).to(tl.float64) - normalizer, mask=found)


@triton.jit(do_not_specialize=["count"])
def edit(count: tl.tensor, edits: tl.tensor, lists: tl.tensor, TILE: tl.constexpr) -> None:
    """Each is four F64: a place in `lists`, and an amount for each `sampling.How`."""
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = index < count
    edits += 4 * index
    keys = lists + tl.load(edits, mask=inside, other=0.0).to(tl.int64)
    old = tl.load(keys, mask=inside, other=0)
    scores = _score(old) + tl.load(edits + 1, mask=inside, other=0.0).to(tl.float32)
    penalty = tl.load(edits + 2, mask=inside, other=1.0).to(tl.float32)
    scores = tl.where(scores > 0, tl.div_rn(scores, penalty), scores * penalty)
    scores = (scores.to(tl.float64) - tl.load(edits + 3, mask=inside, other=0.0)).to(tl.float32)
    tl.store(keys, _key(scores, ~old & _ID), mask=inside & (old != _POISON))


@triton.jit
def choose(
    settings: tl.tensor, logits: tl.tensor, lists: tl.tensor, results: tl.tensor,
    chosen: tl.tensor, size: tl.tensor, SLOTS: tl.constexpr, BUCKETS: tl.constexpr,
) -> None:  # fmt: skip
    """The first result is the token, or -1, and its log-probability if `rank` came before."""
    draw = tl.program_id(0)
    settings += draw * SETTINGS
    keys, results = lists + draw * (size + LANES), results + draw * 2 * SLOTS
    row, heat = tl.load(settings + ROW).to(tl.int32), tl.load(settings + HEAT).to(tl.float32)
    normalizer = tl.load(results + 1)
    best = _lane_bests(keys, size)
    key = best
    if best != _POISON and heat > 0:
        count = _filter(keys, size, best, heat, settings)
        key = _draw(keys, count, best, heat, settings + UNIFORMS, BUCKETS)
    # The next step may be reading its token from `chosen` already, so that is always a valid one.
    id = tl.where(best == _POISON, 0, ~key & _ID)
    tl.store(chosen + row, id)
    tl.store(results, tl.where(best == _POISON, -1, id))
    tl.store(results + 1, tl.load(logits + row * size + id).to(tl.float64) - normalizer)


@triton.jit
def _filter(
    keys: tl.tensor, size: tl.tensor, best: tl.tensor, heat: tl.tensor, settings: tl.tensor
) -> tl.tensor:
    """Keep what passes top_k, then top_p, then min_p, and count it."""
    top_k = tl.load(settings + TOP_K).to(tl.int32)
    top_p, min_p = tl.load(settings + TOP_P), tl.load(settings + MIN_P).to(tl.float32)
    count = size
    if top_k > 0 and top_k < size:
        count = _keep_best(keys, size, top_k, best)
    if top_p < 1:
        _, mass = _weigh(keys, count, _NONE, best, heat)
        # All that is lighter than this could not make up the tail, and need not be searched.
        light = (1 - top_p).to(tl.float32) * mass / count / 2
        count = _keep(keys, count, _lightest(light, best, heat))
        count = _keep(keys, count, _cutoff(keys, count, (top_p * mass).to(tl.float32), best, heat))
    if min_p > 0:
        count = _keep(keys, count, _lightest(min_p, best, heat))
    return count


@triton.jit
def _draw(
    keys: tl.tensor, count: tl.tensor, best: tl.tensor, heat: tl.tensor, uniforms: tl.tensor,
    BUCKETS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    EACH: tl.constexpr = LANES // _BUCKET
    offset, turn = tl.arange(0, _BUCKET), tl.arange(0, BUCKETS // EACH)[:, None]
    buckets = tl.zeros((BUCKETS // EACH, EACH), tl.float32)
    for start in range(0, count, LANES):
        index = start + tl.arange(0, EACH)[:, None] * _BUCKET + offset[None, :]
        weights = _weight(tl.load(keys + index, mask=index < count, other=_NONE), best, heat)
        buckets = tl.where(turn == start // LANES, tl.sum(weights, 1)[None, :], buckets)
    first = _pick(tl.reshape(buckets, (BUCKETS,)), tl.load(uniforms)) * _BUCKET
    some = tl.load(keys + first + offset, mask=first + offset < count, other=_NONE)
    return tl.load(keys + first + _pick(_weight(some, best, heat), tl.load(uniforms + 1)))


@triton.jit
def _pick(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """Where the running sum passes the uniform. No rounding makes that a weight of zero."""
    index, running = tl.arange(0, weights.shape[0]), tl.cumsum(weights.to(tl.float64), 0)
    last = tl.max(tl.where(weights > 0, index, 0))
    return tl.min(tl.where((weights > 0) & (running > uniform * tl.max(running)), index, last))


@triton.jit
def _lane_bests(keys: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Put each lane's best key after the list, and return the best of all."""
    lane = tl.arange(0, LANES)
    bests = tl.full((LANES,), _NONE, tl.int64)
    for start in tl.range(0, size, LANES, loop_unroll_factor=4):
        some = tl.load(keys + start + lane, mask=start + lane < size, other=_NONE)
        bests = tl.maximum(bests, some)
    tl.store(keys + size + lane, bests)
    tl.debug_barrier()
    return tl.max(bests)


@triton.jit
def _keep_best(keys: tl.tensor, size: tl.tensor, wanted: tl.tensor, best: tl.tensor) -> tl.tensor:
    """The best keys are no worse than as many of the lanes' best, which leaves few to search."""
    count, goal = size, wanted.to(tl.float32)
    if wanted <= LANES:
        count = _keep(keys, size, _cutoff(keys + size, tl.minimum(size, LANES), goal, best, 0.0))
    return _keep(keys, count, _cutoff(keys, count, goal, best, 0.0))


@triton.jit
def _cutoff(
    keys: tl.tensor, count: tl.tensor, goal: tl.tensor, best: tl.tensor, heat: tl.tensor
) -> tl.tensor:
    """By bisection, a cutoff that keeps the fewest of the best keys that weigh `goal`."""
    low, high = tl.full((), _NONE, tl.int64), best + 1
    from_low, from_high = count, 0
    while from_low - from_high > 1 and high - low > 1:
        middle = (low + high) >> 1
        found, mass = _weigh(keys, count, middle, best, heat)
        if mass >= goal:
            low, from_low = middle, found
        else:
            high, from_high = middle, found
    return low


@triton.jit
def _weigh(
    keys: tl.tensor, count: tl.tensor, cutoff: tl.tensor, best: tl.tensor, heat: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The number and the weight of the keys from `cutoff` up."""
    lane = tl.arange(0, LANES)
    found, mass = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.float32)
    for start in range(0, count, LANES):
        some = tl.load(keys + start + lane, mask=start + lane < count, other=_NONE)
        found += (some >= cutoff).to(tl.int32)
        mass += tl.where(some >= cutoff, _weight(some, best, heat), 0.0)
    return tl.sum(found), tl.sum(mass)


@triton.jit
def _keep(keys: tl.tensor, count: tl.tensor, cutoff: tl.tensor) -> tl.tensor:
    """Close the list up on the keys from `cutoff` up, and count them."""
    lane, kept = tl.arange(0, LANES), 0
    for start in range(0, count, LANES):
        some = tl.load(keys + start + lane, mask=start + lane < count, other=_NONE)
        stays = (start + lane < count) & (some >= cutoff)
        place = kept + tl.cumsum(stays.to(tl.int32), 0) - 1
        kept += tl.sum(stays.to(tl.int32))
        tl.debug_barrier()
        tl.store(keys + place, some, mask=stays)
    tl.debug_barrier()
    return kept


@triton.jit
def _key(score: tl.tensor, id: tl.tensor) -> tl.tensor:
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # -0 ties with 0
    return (bits ^ (bits >> 31 & 0x7FFF_FFFF)).to(tl.int64) << 24 | (id ^ _ID)


@triton.jit
def _score(key: tl.tensor) -> tl.tensor:
    bits = (key >> 24).to(tl.int32)
    return (bits ^ (bits >> 31 & 0x7FFF_FFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _weight(keys: tl.tensor, best: tl.tensor, heat: tl.tensor) -> tl.tensor:
    """The best weighs 1. With no heat, so does every key, and weighing is counting."""
    weights = tl.where(heat > 0, tl.exp((_score(keys) - _score(best)) * heat), 1.0)
    return tl.where(keys == _NONE, 0.0, weights)


@triton.jit
def _lightest(weight: tl.tensor, best: tl.tensor, heat: tl.tensor) -> tl.tensor:
    """The cutoff for keys that weigh at least so much."""
    return tl.minimum(_key(_score(best) + tl.log(weight) / heat, _ID), best)
