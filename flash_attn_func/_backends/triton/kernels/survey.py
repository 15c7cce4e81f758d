"""Finds, on the device, the tiles that a mask, segments or mask_mod leave wholly or partly visible.

`survey` visits pairs once in a pass, and gives each square block a kind. `plan_tiles` then lists a
sweep's live tiles from those kinds alone.

So hidden tiles are skipped without a sync. The price is quadratic but small: a byte for each block
of 64 by 64 pairs, and in each sweep's list 4 bytes for each pair of tiles.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .entry import kernel
from .geometry import PLAN_HEADER, band, locate, plan_entry, reach, seen_rows
from .masks import visibility
from .memory import load_rows, store_rows
from .mods import mask_mod

HIDDEN, PARTIAL, WHOLE = map(tl.constexpr, range(3))
_SCANNED_IDS = tl.constexpr(512)
_PLANNED_TILES = tl.constexpr(128)


@triton.jit
def _keys_of_segments(
    q_segments: tl.tensor, kv_segments: tl.tensor, first: tl.tensor, owned: tl.tensor,
    begin: tl.tensor, end: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Narrows a range of keys to those whose ids lie between the least and greatest query's."""
    own_ids = load_rows(q_segments, first, owned)
    greatest = tl.max(own_ids, 0)
    least = tl.maximum(tl.min(tl.where(owned & (own_ids >= 0), own_ids, greatest), 0), 0)
    firsts = tl.zeros((_SCANNED_IDS,), tl.int32) + end
    ends = tl.zeros((_SCANNED_IDS,), tl.int32)
    for start in range(begin, end, _SCANNED_IDS):
        keys = start + tl.arange(0, _SCANNED_IDS)
        ids = load_rows(kv_segments, start, keys < end)
        may_match = (keys < end) & (ids >= least) & (ids <= greatest)
        firsts = tl.where(may_match, tl.minimum(firsts, keys), firsts)
        ends = tl.where(may_match, keys + 1, ends)
    return tl.min(firsts, 0), tl.max(ends, 0)


@triton.jit
def _first_block(
    row: tl.tensor, query_blocks: tl.tensor, query_start: tl.tensor, nth_sequence: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of a sequence's queries, numbered as `locate` numbers tiles. Each has a row of `blocks`, in
    which keys count from the start of the sequence."""
    return row * query_blocks + query_start // BLOCK + nth_sequence


@kernel
def survey(
    blocks: tl.tensor, seen: tl.tensor, query_blocks: tl.int32, plan_heads: tl.int32,
    sequences: tl.int32, captured: tl.tensor, MASK_MOD: tl.constexpr,
    own_tokens: tl.int32, other_tokens: tl.int32, own_offsets: tl.tensor, other_offsets: tl.tensor,
    q_offsets: tl.tensor, q_offset: tl.int64, ends_aligned: tl.int32,
    before: tl.int64, after: tl.int64, own_segments: tl.tensor, other_segments: tl.tensor,
    mask: tl.tensor, mask_sharing: tl.int32,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    MASK_HAS_KEYS: tl.constexpr, FLOAT_MASK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a block of queries. `blocks` and `seen` start as zeros, and programs that set
    the same flag in `seen` all write 1."""
    batch, sequence, head, first, own_start, own_length, other_start, other_length = locate(
        tl.program_id(0), query_blocks, plan_heads, sequences,
        own_tokens, other_tokens, own_offsets, other_offsets, BLOCK, False,
    )  # fmt: skip
    row = batch * plan_heads + head
    _, low, high = band(
        sequence, own_length, other_length, q_offsets, q_offset, ends_aligned, before, after, False
    )
    begin, end, _, _ = reach(first, own_length, other_length, low, high, BLOCK, BLOCK)
    owned = first + tl.arange(0, BLOCK) < own_length
    if own_segments is not None:
        begin, end = _keys_of_segments(
            own_segments + batch * own_tokens, other_segments + batch * other_tokens,
            first, owned, begin, end,
        )  # fmt: skip
    query_flags, key_flags = seen_rows(row, own_tokens, other_tokens, own_start, other_start, False)
    first_block = _first_block(row, query_blocks, own_start, sequence % sequences, BLOCK)
    kinds = blocks + (first_block + first // BLOCK) * tl.cdiv(other_tokens, BLOCK)

    queries = tl.minimum(own_length - first, BLOCK)
    met = tl.zeros((BLOCK, BLOCK), tl.int32)
    for block in range(begin // BLOCK, tl.cdiv(end, BLOCK)):
        token = block * BLOCK
        visible, _bias = visibility(
            batch, head, first, token, token + tl.arange(0, BLOCK) < end,
            own_length, other_length, low, high,
            own_segments, other_segments, mask, mask_sharing, mask_batch, mask_head, mask_row,
            MASK_HAS_KEYS, FLOAT_MASK, BLOCK, False, True,
        )  # fmt: skip
        if MASK_MOD:
            visible = mask_mod(visible, batch, sequence, head, first, token, captured, False)
        pairs = (visible & owned[:, None]).to(tl.int32)
        met |= pairs
        partners = tl.sum(pairs, 0)
        store_rows(seen, 1, key_flags + token, partners > 0)
        count = tl.sum(partners, 0)
        is_whole = count == queries * tl.minimum(other_length - token, BLOCK)
        kind = tl.where(is_whole, WHOLE, tl.where(count > 0, PARTIAL, HIDDEN))
        tl.store(kinds + block, kind.to(tl.int8))
    store_rows(seen, tl.max(met, 1), query_flags + first, owned)


@kernel
def plan_tiles(
    blocks: tl.tensor, query_blocks: tl.int32, key_blocks: tl.int32, by_key: tl.int32,
    plan: tl.tensor, tiles: tl.int32, plan_heads: tl.int32, sequences: tl.int32,
    own_tokens: tl.int32, other_tokens: tl.int32, own_offsets: tl.tensor, other_offsets: tl.tensor,
    own_size: tl.int32, other_size: tl.int32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one own tile's entry in `plan`."""
    program = tl.program_id(0)
    batch, sequence, head, first, own_start, own_length, other_start, other_length = locate(
        program, tiles, plan_heads, sequences,
        own_tokens, other_tokens, own_offsets, other_offsets, own_size, True,
    )  # fmt: skip
    other_length = tl.where(first < own_length, other_length, 0)  # a sequence has tiles to spare
    row = batch * plan_heads + head
    entry, entry_last = plan_entry(row, program % tiles, tiles, other_tokens, other_size)
    query_start = tl.where(by_key != 0, other_start, own_start)
    first_block = _first_block(row, query_blocks, query_start, sequence % sequences, BLOCK)
    kinds = blocks + first_block * key_blocks
    own_step, other_step = (
        tl.where(by_key != 0, 1, key_blocks),
        tl.where(by_key != 0, key_blocks, 1),
    )
    own_blocks_end = tl.cdiv(tl.minimum(first + own_size, own_length), BLOCK)

    interior, edges = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for start in range(0, tl.cdiv(other_length, other_size), _PLANNED_TILES):
        tile = start + tl.arange(0, _PLANNED_TILES)
        is_whole = (tile + 1) * other_size <= other_length
        is_live = tl.zeros((_PLANNED_TILES,), tl.int32) != 0
        for own_block in range(first // BLOCK, own_blocks_end):
            for within in range(0, other_size, BLOCK):
                token = tile * other_size + within
                offsets = (token // BLOCK).to(tl.int64) * other_step
                offsets += tl.cast(own_block, tl.int64) * own_step
                kind = tl.load(kinds + offsets, token < other_length, HIDDEN)
                is_whole &= kind == WHOLE
                is_live |= kind != HIDDEN
        wholes = is_whole.to(tl.int32)
        partials = is_live.to(tl.int32) - wholes
        is_edge = partials != 0
        tl.store(plan + entry + PLAN_HEADER + interior + tl.cumsum(wholes, 0) - 1, tile, is_whole)
        tl.store(plan + entry_last - edges - tl.cumsum(partials, 0) + 1, tile, is_edge)
        interior += tl.sum(wholes, 0)
        edges += tl.sum(partials, 0)
    tl.store(plan + entry, interior)
    tl.store(plan + entry + 1, edges)
