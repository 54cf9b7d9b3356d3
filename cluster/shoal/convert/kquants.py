"""Encoders for the K types, which the `gguf` package can only decode.

A block is 256 weights in groups. Each group has a small integer scale, and the block has the
float16 unit of those scales. Every encoder maps [blocks, 256] floats to [blocks, bytes].

Scales come from a search: round to several nearby grids, fit each rounding by least squares, and
keep the best. Large weights count for more in the fit, as in llama.cpp.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Bytes = NDArray[np.uint8]

# Levels by which a trial grid is finer or coarser than the one that just spans its group.
_STRETCHES = np.linspace(-1, 1, 11, dtype=np.float32)


def q4_k(blocks: Floats) -> Bytes:
    header, levels = _affine(blocks, top=15)
    return np.hstack([header, _pack(levels, bits=4, stride=32)])


def q5_k(blocks: Floats) -> Bytes:
    header, levels = _affine(blocks, top=31)
    high, low = _pack(levels >> 4, bits=1, stride=32), _pack(levels & 15, bits=4, stride=32)
    return np.hstack([header, high, low])


def q6_k(blocks: Floats) -> Bytes:
    """weight = unit * scale * (level - 32), in 16 groups of 16."""
    groups = blocks.reshape(-1, 16, 16)
    fitted = _fit_scales(_columns(groups)).reshape(-1, 16)
    unit = (_extreme(fitted, axis=1) / -128).astype(np.float16)
    scales = _round(fitted * _inverse(unit), -128, 127)
    levels = _round(groups * _inverse(unit * scales)[..., None], -32, 31) + 32
    stored = levels.astype(np.uint8).reshape(-1, 256)
    low, high = _pack(stored & 15, bits=4, stride=64), _pack(stored >> 4, bits=2, stride=32)
    return np.hstack([low, high, scales.astype(np.int8).view(np.uint8), unit.view(np.uint8)])


def _affine(blocks: Floats, top: int) -> tuple[Bytes, Bytes]:
    """weight = unit * scale * level - drop unit * drop, in 8 groups of 32: header and levels."""
    groups = blocks.reshape(-1, 8, 32)
    fitted = _fit_scales_and_drops(_columns(groups), top).reshape(2, -1, 8)
    units = (fitted.max(axis=2, keepdims=True) / 63).astype(np.float16)
    sixes = _round(fitted * _inverse(units), 0, 63)
    scale, drop = (units * sixes)[..., None]
    levels = _round((groups + drop) * _inverse(scale), 0, top)
    # Groups 0 to 3 take a byte a value, and lend its two spare bits to groups 4 to 7.
    early, late = np.split(sixes.astype(np.uint8), 2, axis=2)
    packed = [*(early | (late >> 4) << 6), (late[0] & 15) | late[1] << 4]
    return np.hstack([*units.view(np.uint8), *packed]), levels.astype(np.uint8).reshape(-1, 256)


def _fit_scales(x: Floats) -> Floats:
    """[16, groups] to each group's scale. The largest weight takes -32, the side with room."""
    importance = x * x
    weighted = importance * x
    relative = x * _inverse(-_extreme(x, axis=0))
    scales, gains = [], []
    for stretch in _STRETCHES:
        q = _round(relative * (32 + stretch), -32, 31)
        qx = _dot(weighted, q)
        scales.append(qx * _inverse(_dot(importance * q, q)))
        gains.append(scales[-1] * qx)
    return np.asarray(np.choose(np.argmax(gains, axis=0), scales))


def _fit_scales_and_drops(x: Floats, top: int) -> Floats:
    """[32, groups] to [2, groups]: x is about scale * level - drop, and no drop is negative."""
    importance = np.abs(x) + np.sqrt(_dot(x, x) / len(x))
    importance *= _inverse(importance.sum(axis=0))
    mean_x = _dot(importance, x)
    low = np.minimum(x.min(axis=0), 0)
    relative = (x - low) * _inverse(x.max(axis=0) - low)
    fits, gains = [], []
    for stretch in _STRETCHES:
        q = _round(relative * (top + stretch), 0, top)
        weighted = importance * q
        mean_q, qq, qx = weighted.sum(axis=0), _dot(weighted, q), _dot(weighted, x)
        slope = (qx - mean_q * mean_x) * _inverse(qq - mean_q * mean_q)
        drop = np.maximum(slope * mean_q - mean_x, 0)
        scale = (qx + drop * mean_q) * _inverse(qq)
        fits.append(np.stack([scale, drop]))
        gains.append(scale * qx - drop * mean_x)  # the mean of x squared, less the error
    return np.asarray(np.choose(np.argmax(gains, axis=0), fits))


def _pack(values: NDArray[np.integer[Any]], bits: int, stride: int) -> Bytes:
    """Values that lie `stride` apart share a byte, the first of them in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    lanes = values.reshape(len(values), -1, len(shifts), stride) << shifts
    return np.asarray(np.bitwise_or.reduce(lanes, axis=2)).reshape(len(values), -1)


def _columns(groups: Floats) -> Floats:
    """A column a group: NumPy sums long rows far faster than it sums along short ones."""
    return np.ascontiguousarray(groups.reshape(-1, groups.shape[-1]).T)


def _dot(a: Floats, b: Floats) -> Floats:
    """Plain products and sums, which round alike on every CPU; einsum and BLAS may fuse them."""
    return np.asarray((a * b).sum(axis=0))


def _extreme(x: Floats, axis: int) -> Floats:
    low, high = x.min(axis=axis, keepdims=True), x.max(axis=axis, keepdims=True)
    return np.asarray(np.where(-low > high, low, high))


def _inverse(x: Floats) -> Floats:
    """1 / x in float32, and 0 where that would overflow."""
    wide = x.astype(np.float32, copy=False)
    usable = np.abs(wide) >= np.finfo(np.float32).tiny
    return np.asarray(np.divide(1, wide, out=np.zeros_like(wide), where=usable))


def _round(x: Floats, low: int, high: int) -> Floats:
    """In place: every caller passes a temporary."""
    return np.clip(np.rint(x, out=x), low, high, out=x)
