"""Finds, on the device, the tiles that a mask, segments or mask_mod leave wholly or partly visible.

`survey` visits pairs once in a pass, and gives each square block a kind. `plan_tiles` then lists a
sweep's live tiles from those kinds alone.

So hidden tiles are skipped without a sync. The price is quadratic but small: a byte for each block
of 64 by 64 pairs, and in each sweep's list 4 bytes for each pair of tiles.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import Pairs, Program, Survey, Tokens
from .geometry import PLAN_HEADER, Band, Own, Tile, band_of, locate, plan_entry, seen_rows
from .masks import visibility
from .memory import load_rows, store_rows

HIDDEN, PARTIAL, WHOLE = map(tl.constexpr, range(3))
_SCANNED_IDS = tl.constexpr(512)
_CLEARED_BLOCKS = tl.constexpr(128)
_PLANNED_TILES = tl.constexpr(128)


@triton.jit
def _keys_of_segments(
    own: Own, owned: tl.tensor, band: Band, pairs: Pairs
) -> tuple[tl.tensor, ...]:
    """The range of the band's keys whose ids lie between the least and greatest query's."""
    begin, end = band.begin, band.end
    kv_segments = pairs.other_segments + own.batch * pairs.tokens.other
    own_ids = load_rows(pairs.own_segments + own.batch * pairs.tokens.own, own.first, owned)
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
def _kinds(found: Survey, row: tl.tensor, query_block: tl.tensor) -> tl.tensor:
    """Blocks of queries are numbered as `locate` numbers tiles, and keys count from the start of
    their sequence."""
    return found.blocks + (row * found.query_blocks + query_block) * found.key_blocks


@triton.jit
def survey(found: Survey, pairs: Pairs, program: Program) -> None:
    """A program owns a block of queries. `seen` starts as zeros, and programs that set the same
    flag in it all write 1."""
    BLOCK: tl.constexpr = found.BLOCK
    own = locate(tl.program_id(0), found.query_blocks, found.heads, BLOCK, pairs.tokens, False)
    row = own.batch * found.heads + own.head
    band = band_of(own, pairs, BLOCK, BLOCK)
    begin, end = band.begin, band.end
    owned = own.first + tl.arange(0, BLOCK) < own.length
    if pairs.own_segments is not None:
        begin, end = _keys_of_segments(own, owned, band, pairs)
    query_flags, key_flags = seen_rows(row, own, pairs)
    kinds = _kinds(found, row, own.number)
    first_block, blocks_end = begin // BLOCK, tl.cdiv(end, BLOCK)
    for start in range(0, found.key_blocks, _CLEARED_BLOCKS):
        blocks = start + tl.arange(0, _CLEARED_BLOCKS)
        is_outside = (blocks < first_block) | (blocks >= blocks_end)
        tl.store(kinds + blocks, HIDDEN, is_outside & (blocks < found.key_blocks))

    queries = tl.minimum(own.length - own.first, BLOCK)
    met = tl.zeros((BLOCK, BLOCK), tl.int32)
    for block in range(first_block, blocks_end):
        token = block * BLOCK
        tile = Tile(own, band, own.head, token, token + tl.arange(0, BLOCK) < end)
        shown = visibility(tile, pairs, program, BLOCK, True)
        attending = (shown.visible & owned[:, None]).to(tl.int32)
        met |= attending
        partners = tl.sum(attending, 0)
        store_rows(found.seen, 1, key_flags + token, partners > 0)
        count = tl.sum(partners, 0)
        is_whole = count == queries * tl.minimum(own.other_length - token, BLOCK)
        kind = tl.where(is_whole, WHOLE, tl.where(count > 0, PARTIAL, HIDDEN))
        tl.store(kinds + block, kind.to(tl.int8))
    store_rows(found.seen, tl.max(met, 1), query_flags + own.first, owned)


@triton.jit
def plan_tiles(
    found: Survey,
    plan: tl.tensor,
    tokens: Tokens,
    tiles: tl.int32,
    own_size: tl.int32,
    other_size: tl.int32,
    by_key: tl.int32,
) -> None:
    """Writes one own tile's entry in `plan`."""
    BLOCK: tl.constexpr = found.BLOCK
    own = locate(tl.program_id(0), tiles, found.heads, own_size, tokens, True)
    # A sequence has tiles to spare.
    other_length = tl.where(own.first < own.length, own.other_length, 0)
    row = own.batch * found.heads + own.head
    entry, entry_last = plan_entry(row, own, tiles, tokens, other_size)
    query_start = tl.where(by_key != 0, own.other_start, own.start)
    kinds = _kinds(found, row, query_start // BLOCK + own.sequence % tokens.sequences)
    own_step = tl.where(by_key != 0, 1, found.key_blocks)
    other_step = tl.where(by_key != 0, found.key_blocks, 1)
    own_blocks_end = tl.cdiv(tl.minimum(own.first + own_size, own.length), BLOCK)

    interior, edges = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for start in range(0, tl.cdiv(other_length, other_size), _PLANNED_TILES):
        tile = start + tl.arange(0, _PLANNED_TILES)
        is_whole = (tile + 1) * other_size <= other_length
        is_live = tl.zeros((_PLANNED_TILES,), tl.int32) != 0
        for own_block in range(own.first // BLOCK, own_blocks_end):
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
