"""What every kernel does to a tile of products: masks, softcap, ALiBi, softmax and dropout.

Scores are held times log2(e), ready for exp2, except with a float mask: finfo.min would overflow.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from ... import dropout_hash
from .memory import VECTOR, load_rows

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
MIX_FIRST, MIX_SECOND = map(tl.constexpr, dropout_hash.MULTIPLIERS)


@triton.jit
def products(own: tl.tensor, other: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(own, tl.trans(other), input_precision=PRECISION)


@triton.jit
def add_products(
    total: tl.tensor, own: tl.tensor, other: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + own other'."""
    return tl.dot(own, tl.trans(other), total, input_precision=PRECISION)


@triton.jit
def accumulate(
    total: tl.tensor, weights: tl.tensor, other: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + weights other."""
    return tl.dot(weights.to(other.dtype), other, total, input_precision=PRECISION)


@triton.jit
def along_queries(values: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    return values[None, :] if BY_KEY else values[:, None]


@triton.jit
def _load_mask(
    corner: tl.tensor, row_stride: tl.tensor, rows: tl.tensor, keys: tl.tensor,
    length_q: tl.tensor, length_k: tl.tensor, MASK_HAS_KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers = corner + rows.to(tl.int64) * row_stride * VECTOR
    inside = rows < length_q
    if MASK_HAS_KEYS:  # rows are padded to whole vectors
        pointers = pointers + keys
        inside = inside & (keys < tl.cdiv(length_k, VECTOR) * VECTOR)
    return tl.load(pointers, inside, 0)


@triton.jit
def visibility(
    batch: tl.tensor, head: tl.tensor, first: tl.tensor, token: tl.tensor, valid: tl.tensor,
    own_length: tl.tensor, other_length: tl.tensor, low: tl.tensor, high: tl.tensor,
    own_segments: tl.tensor, other_segments: tl.tensor,
    mask: tl.tensor, mask_sharing: tl.tensor,
    mask_batch: tl.tensor, mask_head: tl.tensor, mask_row: tl.tensor,
    MASK_HAS_KEYS: tl.constexpr, FLOAT_MASK: tl.constexpr,
    OWN: tl.constexpr, BY_KEY: tl.constexpr, EDGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Which pairs of a tile attend, and the float mask's values there."""
    own = first + tl.arange(0, OWN)
    i, j = own[:, None], (token + tl.arange(0, valid.shape[0]))[None, :]
    visible = tl.full((OWN, valid.shape[0]), True, tl.int1)
    bias = tl.zeros((OWN, valid.shape[0]), tl.float32)
    if EDGE:
        # One unsigned comparison tests both ends of a row's span.
        span = tl.maximum(tl.minimum(i + high + 1, other_length) - (i + low), 0)
        into_span = (token - low - i) + tl.arange(0, valid.shape[0])[None, :]
        visible = into_span.to(tl.uint32) < span.to(tl.uint32)
        if own_segments is not None:  # dense only, so lengths are strides
            own_ids = load_rows(own_segments, batch * own_length + first, own < own_length)
            other_ids = load_rows(other_segments, batch * other_length + token, valid)
            visible &= (own_ids[:, None] == other_ids[None, :]) & (own_ids >= 0)[:, None]
            visible &= valid[None, :]
    if mask is not None:
        corner = (batch.to(tl.int32) // mask_sharing).to(tl.int64) * mask_batch
        corner = mask + (corner + head.to(tl.int64) * mask_head) * VECTOR
        if BY_KEY:
            values = _load_mask(corner, mask_row, j, i, other_length, own_length, MASK_HAS_KEYS)
        else:
            values = _load_mask(corner, mask_row, i, j, own_length, other_length, MASK_HAS_KEYS)
        if FLOAT_MASK:
            bias = tl.broadcast_to(values.to(tl.float32), OWN, valid.shape[0])
            if EDGE:
                visible &= bias != float("-inf")
        elif EDGE:
            visible &= values != 0
    return visible, bias


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Accurate relative to x, since the cap multiplies its error. 1 - e cancels near zero."""
    e = tl.exp2(tl.abs(x) * (LOG2_E * -2.0))
    far = (1.0 - e) / (1.0 + e)
    x2 = x * x
    series = (((x2 * (62 / 2835) - 17 / 315) * x2 + 2 / 15) * x2 - 1 / 3) * x2 * x + x
    return tl.where(x2 < 0.0625, series, tl.where(x < 0, -far, far))


@triton.jit
def scores(
    raw: tl.tensor, visible: tl.tensor, bias: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    slopes: tl.tensor, slope_index: tl.tensor, first: tl.tensor, token: tl.tensor,
    diagonal: tl.tensor, FLOAT_MASK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """S from Q K', with -inf where hidden, and T under softcap."""
    UNIT: tl.constexpr = 1.0 if FLOAT_MASK else LOG2_E
    if softcap is None:
        tanh = raw
        s = raw * (scale * UNIT)
    else:
        tanh = _tanh(raw * (scale / softcap))
        s = tanh * (softcap * UNIT)
    if slopes is not None:
        centres = (token - first - diagonal - tl.arange(0, raw.shape[0])).to(tl.float32)
        distance = tl.abs(centres[:, None] + tl.arange(0, raw.shape[1]).to(tl.float32)[None, :])
        s -= distance * (tl.load(slopes + slope_index) * UNIT)
    if FLOAT_MASK:
        s += bias
    return tl.where(visible, s, float("-inf")), tanh


@triton.jit
def through_tanh(x: tl.tensor, tanh: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is not None:
        x = x * (1.0 - tanh * tanh)
    return x


@triton.jit
def exponential(difference: tl.tensor, FLOAT_MASK: tl.constexpr) -> tl.tensor:
    """exp of a difference of scores."""
    return tl.exp2(difference * LOG2_E if FLOAT_MASK else difference)


@triton.jit
def weights(
    s: tl.tensor, lse: tl.tensor, log2_total: tl.tensor, FLOAT_MASK: tl.constexpr
) -> tl.tensor:
    """P, or NaN in a row without a key. With a float mask, `lse` is only the row's peak: added to
    a peak such as -1e9, the log of the total would be rounded away."""
    return tl.exp2((s - lse) * LOG2_E - log2_total if FLOAT_MASK else s - lse * LOG2_E)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 13)) * MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def kept(
    seeds: tl.tensor, threshold: tl.tensor, batch: tl.tensor, head: tl.tensor,
    own_token: tl.tensor, other_token: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, BY_KEY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights that dropout_hash.py keeps. Tokens count from the start of the batch row."""
    if seeds is None:
        keep = tl.full((OWN, OTHER), True, tl.int1)
    else:
        seed = tl.load(seeds + batch)
        low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
        own = (own_token + tl.arange(0, OWN)).to(tl.uint32)[:, None]
        other = (other_token + tl.arange(0, OTHER)).to(tl.uint32)[None, :]
        i, j = other if BY_KEY else own, own if BY_KEY else other
        row = _mix(_mix(i + low) ^ _mix(head.to(tl.uint32) + high)) | 1
        column = _mix(_mix(j + high) ^ low) | 1
        keep = (row * column).to(tl.int32, bitcast=True) >= threshold
    return keep
