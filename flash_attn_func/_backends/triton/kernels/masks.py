"""Which pairs of a tile attend: the band, segments and the mask."""

from __future__ import annotations

import triton
import triton.language as tl

from .memory import VECTOR, load_rows


@triton.jit
def load_mask(
    mask: tl.tensor, sharing: tl.tensor,
    batch_stride: tl.tensor, head_stride: tl.tensor, row_stride: tl.tensor,
    batch: tl.tensor, head: tl.tensor, first: tl.tensor, token: tl.tensor,
    own_length: tl.tensor, other_length: tl.tensor,
    HAS_KEYS: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, BY_KEY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of the mask or of its tangent, with zeros past its ends."""
    if mask is None:
        tile = tl.zeros((OWN, OTHER), tl.float32)
    else:
        own, other = (first + tl.arange(0, OWN))[:, None], (token + tl.arange(0, OTHER))[None, :]
        if BY_KEY:
            rows, keys, length_q, length_k = other, own, other_length, own_length
        else:
            rows, keys, length_q, length_k = own, other, own_length, other_length
        corner = (batch.to(tl.int32) // sharing).to(tl.int64) * batch_stride
        corner += head.to(tl.int64) * head_stride
        pointers = mask + corner * VECTOR + rows.to(tl.int64) * row_stride * VECTOR
        inside = rows < length_q
        if HAS_KEYS:  # rows are padded to whole vectors
            pointers = pointers + keys
            inside = inside & (keys < tl.cdiv(length_k, VECTOR) * VECTOR)
        tile = tl.broadcast_to(tl.load(pointers, inside, 0), OWN, OTHER)
    return tile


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
    OTHER: tl.constexpr = valid.shape[0]
    visible = tl.full((OWN, OTHER), True, tl.int1)
    bias = tl.zeros((OWN, OTHER), tl.float32)
    if EDGE:
        own = first + tl.arange(0, OWN)
        i = own[:, None]
        # One unsigned comparison tests both ends of a row's span.
        span = tl.maximum(tl.minimum(i + high + 1, other_length) - (i + low), 0)
        into_span = (token - low - i) + tl.arange(0, OTHER)[None, :]
        visible = into_span.to(tl.uint32) < span.to(tl.uint32)
        if own_segments is not None:  # dense only, so lengths are strides
            own_ids = load_rows(own_segments, batch * own_length + first, own < own_length)
            other_ids = load_rows(other_segments, batch * other_length + token, valid)
            visible &= (own_ids[:, None] == other_ids[None, :]) & (own_ids >= 0)[:, None]
            visible &= valid[None, :]
    if mask is not None:
        values = load_mask(
            mask, mask_sharing, mask_batch, mask_head, mask_row,
            batch, head, first, token, own_length, other_length, MASK_HAS_KEYS, OWN, OTHER, BY_KEY,
        )  # fmt: skip
        if FLOAT_MASK:
            bias = values.to(tl.float32)
            if EDGE:
                visible &= bias != float("-inf")
        elif EDGE:
            visible &= values != 0
    return visible, bias
