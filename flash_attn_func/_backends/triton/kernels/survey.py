"""Finds, on the device, the tiles that a mask or segments leave wholly or partly visible."""

from __future__ import annotations

import triton.language as tl

from .entry import kernel
from .geometry import PLAN_HEADER, band, locate, plan_entry, plan_row, reach
from .memory import store_rows
from .scores import visibility


@kernel
def survey(
    tiles: tl.int32, own_heads: tl.int32, sequences: tl.int32,
    own_tokens: tl.int32, other_tokens: tl.int32, own_offsets: tl.tensor, other_offsets: tl.tensor,
    q_offsets: tl.tensor, q_offset: tl.int64, ends_aligned: tl.int32,
    before: tl.int64, after: tl.int64, own_segments: tl.tensor, other_segments: tl.tensor,
    mask: tl.tensor, mask_sharing: tl.int32,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    plan: tl.tensor, seen: tl.tensor, plan_sharing: tl.int32, plan_heads: tl.int32,
    MASK_HAS_KEYS: tl.constexpr, FLOAT_MASK: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the own tile's entry in `plan`, and sets `seen`, which starts as zeros, for each token
    that takes part. Programs that set the same flag all write 1."""
    batch, sequence, head, first, _, own_length, _, other_length = locate(
        tiles, own_heads, sequences, own_tokens, other_tokens, own_offsets, other_offsets,
        OWN, BY_KEY,
    )  # fmt: skip
    _, low, high = band(
        sequence, own_length, other_length, q_offsets, q_offset, ends_aligned, before, after, BY_KEY
    )
    begin, end, _, _ = reach(first, own_length, other_length, low, high, OWN, OTHER)
    owned = first + tl.arange(0, OWN) < own_length
    row = plan_row(batch, head, plan_sharing, plan_heads)
    entry, entry_last, flags = plan_entry(row, first, tiles, own_tokens, other_tokens, OWN, OTHER)

    own_count = tl.sum(owned.to(tl.int32), 0)
    interior, edges = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    met = tl.zeros((OWN, OTHER), tl.int32)
    for tile in range(begin // OTHER, tl.cdiv(end, OTHER)):
        token = tile * OTHER
        visible, _bias = visibility(
            batch, head, first, token, token + tl.arange(0, OTHER) < end,
            own_length, other_length, low, high,
            own_segments, other_segments, mask, mask_sharing, mask_batch, mask_head, mask_row,
            MASK_HAS_KEYS, FLOAT_MASK, OWN, BY_KEY, True,
        )  # fmt: skip
        pairs = (visible & owned[:, None]).to(tl.int32)
        met |= pairs
        partners = tl.sum(pairs, 0)
        store_rows(seen, 1, flags + token, partners > 0)
        count = tl.sum(partners, 0)
        whole = count == own_count * OTHER
        partial = (count > 0) & (count < own_count * OTHER)
        tl.store(plan + entry + PLAN_HEADER + interior, tile, whole)
        tl.store(plan + entry_last - edges, tile, partial)
        interior += whole.to(tl.int32)
        edges += partial.to(tl.int32)
    store_rows(seen, tl.max(met, 1), flags + other_tokens + first, owned)
    tl.store(plan + entry, interior)
    tl.store(plan + entry + 1, edges)
