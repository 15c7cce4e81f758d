"""Which pairs of a tile attend: the band, segments, the mask and mask_mod."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Mask, Pairs, Program
from .geometry import Tile
from .memory import VECTOR, load_rows
from .mods import coordinates


class Visibility(NamedTuple):
    visible: tl.tensor
    bias: tl.tensor  # a float mask's values


@triton.jit
def load_mask(mask: Mask, tile: Tile, OWN: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    """A tile of the mask or of its tangent, with zeros past its ends."""
    OTHER: tl.constexpr = tile.valid.shape[0]
    own = tile.own
    i, j = (own.first + tl.arange(0, OWN))[:, None], (tile.token + tl.arange(0, OTHER))[None, :]
    if BY_KEY:
        rows, keys, length_q, length_k = j, i, own.other_length, own.length
    else:
        rows, keys, length_q, length_k = i, j, own.length, own.other_length
    corner = (own.batch.to(tl.int32) // mask.sharing).to(tl.int64) * mask.batch_stride
    corner += tile.head.to(tl.int64) * mask.head_stride
    pointers = mask.tensor + corner * VECTOR + rows.to(tl.int64) * mask.row_stride * VECTOR
    inside = rows < length_q
    if mask.HAS_KEYS:  # rows are padded to whole vectors
        pointers = pointers + keys
        inside = inside & (keys < tl.cdiv(length_k, VECTOR) * VECTOR)
    return tl.broadcast_to(tl.load(pointers, inside, 0), OWN, OTHER)


@triton.jit
def visibility(
    tile: Tile, pairs: Pairs, program: Program, OWN: tl.constexpr, EDGE: tl.constexpr
) -> Visibility:
    OTHER: tl.constexpr = tile.valid.shape[0]
    visible = tl.full((OWN, OTHER), True, tl.int1)
    bias = tl.zeros((OWN, OTHER), tl.float32)
    if EDGE:
        own, band = tile.own, tile.band
        owned = own.first + tl.arange(0, OWN)
        i = owned[:, None]
        # One unsigned comparison tests both ends of a row's span.
        span = tl.maximum(tl.minimum(i + band.high + 1, own.other_length) - (i + band.low), 0)
        into_span = (tile.token - band.low - i) + tl.arange(0, OTHER)[None, :]
        visible = into_span.to(tl.uint32) < span.to(tl.uint32)
        if pairs.own_segments is not None:  # dense only, so lengths are strides
            own_index = own.batch * own.length + own.first
            other_index = own.batch * own.other_length + tile.token
            own_ids = load_rows(pairs.own_segments, own_index, owned < own.length)
            other_ids = load_rows(pairs.other_segments, other_index, tile.valid)
            visible &= (own_ids[:, None] == other_ids[None, :]) & (own_ids >= 0)[:, None]
            visible &= tile.valid[None, :]
    if pairs.FLOAT_MASK:
        bias = load_mask(pairs.mask, tile, OWN, pairs.BY_KEY).to(tl.float32)
        if EDGE:
            visible &= bias != float("-inf")
    elif EDGE and pairs.mask.tensor is not None:
        visible &= load_mask(pairs.mask, tile, OWN, pairs.BY_KEY) != 0
    if EDGE and program.mask_mod is not None:
        visible &= program.mask_mod(coordinates(tile, OWN, pairs.BY_KEY), program.captured)
    return Visibility(visible, bias)
