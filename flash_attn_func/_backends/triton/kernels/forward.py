"""out and lse, by online softmax."""

from __future__ import annotations

import triton.language as tl

from .dropout import kept
from .entry import kernel
from .geometry import (
    band,
    locate,
    nth_tile,
    own_tile,
    plan_entry,
    plan_row,
    planned_edges,
    reach,
    seen_rows,
    takes_part,
    tile_count,
)
from .masks import visibility
from .memory import load_rows, load_tile, row_index, store_rows, store_tile
from .mods import faulty_pairs, mask_mod, score_mod
from .pages import load_keys, page_places
from .products import accumulate, score_products
from .scores import LN_2, LOG2_E, biased, capped, distances, exponential
from .suspects import has_wrong_row, is_suspect, marked_as_coarse


@kernel
def forward(
    q: tl.tensor, q_b: tl.int64, q_s: tl.int32, q_h: tl.int64,
    k: tl.tensor, k_b: tl.int64, k_s: tl.int32, k_h: tl.int64,
    v: tl.tensor, v_b: tl.int64, v_s: tl.int32, v_h: tl.int64,
    out: tl.tensor, out_b: tl.int64, out_s: tl.int32, out_h: tl.int64,
    lse: tl.tensor, peak: tl.tensor, log2_total: tl.tensor, fault: tl.tensor,
    suspects: tl.tensor, only_suspects: tl.int32,
    witness: tl.tensor, has_witness: tl.int32, limit: tl.tensor,
    group: tl.int32, scale: tl.tensor, softcap: tl.tensor, slopes: tl.tensor,
    query_hashes: tl.tensor, key_hashes: tl.tensor, threshold: tl.int32, keep_scale: tl.tensor,
    COARSE_TANH: tl.constexpr, PRECISION: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    tiles: tl.int32, own_heads: tl.int32, sequences: tl.int32,
    own_tokens: tl.int32, other_tokens: tl.int32, own_offsets: tl.tensor, other_offsets: tl.tensor,
    q_offsets: tl.tensor, q_offset: tl.int64, ends_aligned: tl.int32,
    before: tl.int64, after: tl.int64, own_segments: tl.tensor, other_segments: tl.tensor,
    mask: tl.tensor, mask_sharing: tl.int32,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    plan: tl.tensor, seen: tl.tensor, plan_sharing: tl.int32, plan_heads: tl.int32,
    block_table: tl.tensor, pages: tl.int32, page_size: tl.int32,
    captured: tl.tensor, MASK_MOD: tl.constexpr, SCORE_MOD: tl.constexpr, ANY_SIZE: tl.constexpr,
    MASK_HAS_KEYS: tl.constexpr, FLOAT_MASK: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """It writes `lse`, or else `peak` and `log2_total` as `weights` reads them. With a `witness`,
    a launch for `only_suspects` judges each tile by the lse that it finds there.

    Programs that meet one of `faulty_pairs` all write 1 to `fault`."""
    batch, sequence, head, first, own_start, own_length, other_start, other_length = locate(
        tl.program_id(0), tiles, own_heads, sequences,
        own_tokens, other_tokens, own_offsets, other_offsets, OWN, False,
    )  # fmt: skip
    if lse is None:
        suspect = is_suspect(suspects, batch, own_heads, head, group)
        if (only_suspects != 0) & (suspect == 0):
            return
    else:
        suspect = only_suspects != 0
    diagonal, low, high = band(
        sequence, own_length, other_length, q_offsets, q_offset, ends_aligned, before, after, False
    )
    begin, end, inner_begin, inner_end = reach(
        first, own_length, other_length, low, high, OWN, OTHER
    )
    owned = first + tl.arange(0, OWN) < own_length
    query, kv_head = own_start + first, head // group
    row = plan_row(batch, head, plan_sharing, plan_heads)
    tile = own_tile(tl.program_id(0), tiles, False)
    entry, entry_last = plan_entry(row, tile, tiles, other_tokens, OTHER)
    edges = planned_edges(plan, entry)
    own_flags, flags = seen_rows(row, own_tokens, other_tokens, own_start, other_start, False)
    slope_index = sequence * own_heads + head
    index = row_index(own_tokens, own_heads, batch, query, head)
    if witness is not None:  # noqa: SIM102, as only this test is made while compiling
        if suspect:
            has_key = takes_part(seen, own_flags, first, owned, other_length, low, high)
            given = load_rows(lse, index, owned)
            if has_wrong_row(given, has_key, limit, witness, has_witness) == 0:
                return

    queries = load_tile(q, q_b, q_s, q_h, batch, query, head, owned, DIM, WIDTH)
    own_hash = load_rows(query_hashes, index, owned)
    row_peak = tl.full((OWN,), float("-inf"), tl.float32)
    total = tl.zeros((OWN,), tl.float32)
    result = tl.zeros((OWN, V_WIDTH), tl.float32)
    has_fault = tl.zeros((OWN,), tl.int32)
    for EDGE in tl.static_range(2):
        count = tile_count(plan, entry, begin, end, inner_begin, inner_end, suspect, OTHER, EDGE)
        for n in range(count):
            token, valid = nth_tile(
                n, plan, entry, entry_last, edges, seen, flags,
                begin, end, inner_begin, inner_end, suspect, OTHER, EDGE,
            )  # fmt: skip
            key = other_start + token
            blocks, slots = page_places(block_table, pages, page_size, sequence, token, valid)
            keys = load_keys(
                k, k_b, k_s, k_h, batch, key, kv_head, valid,
                block_table, blocks, slots, DIM, WIDTH,
            )  # fmt: skip
            visible, bias = visibility(
                batch, head, first, token, valid, own_length, other_length, low, high,
                own_segments, other_segments, mask, mask_sharing, mask_batch, mask_head, mask_row,
                MASK_HAS_KEYS, FLOAT_MASK, OWN, False, EDGE,
            )  # fmt: skip
            if MASK_MOD and EDGE:
                visible = mask_mod(visible, batch, sequence, head, first, token, captured, False)
            distance = distances(first, token, diagonal, slopes, OWN, OTHER)
            raw = score_products(queries, keys, PRECISION, False, EDGE)
            s, _ = capped(raw, scale, softcap, COARSE_TANH, ANY_SIZE, True)
            if fault is not None:
                bad = faulty_pairs(visible, s, batch, sequence, head, first, token, captured, False)
                has_fault |= tl.max(bad.to(tl.int32), 1)
            if SCORE_MOD:
                s = score_mod(s, batch, sequence, head, first, token, captured, False)
            s = biased(s, visible, bias, distance, slopes, slope_index, FLOAT_MASK, ANY_SIZE)
            new_peak = tl.maximum(row_peak, tl.max(s, 1))
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            p = exponential(s - shift[:, None], ANY_SIZE)
            decay = exponential(row_peak - shift, ANY_SIZE)
            total = total * decay + tl.sum(p, 1)
            row_peak = new_peak
            keep = kept(own_hash, key_hashes, batch * other_tokens + key, valid, threshold)
            values = load_keys(
                v, v_b, v_s, v_h, batch, key, kv_head, valid,
                block_table, blocks, slots, V_DIM, V_WIDTH,
            )  # fmt: skip
            result = accumulate(result * decay[:, None], tl.where(keep, p, 0.0), values, PRECISION)

    if fault is not None:
        tl.store(fault + tl.zeros((OWN,), tl.int32), has_fault, owned & (has_fault != 0))
    no_key = total == 0
    total = tl.where(no_key, 1.0, total)
    result = tl.where(no_key[:, None], 0.0, result * (keep_scale / total)[:, None])
    store_tile(out, out_b, out_s, out_h, batch, query, head, owned, result, V_DIM)
    if lse is None:
        folded = tl.where(suspect, 0.0, row_peak * LOG2_E if ANY_SIZE else row_peak)
        store_rows(peak, tl.where(suspect, row_peak, 0.0), index, owned)
        store_rows(log2_total, folded + tl.log2(total), index, owned)
    else:
        row_lse = (row_peak if ANY_SIZE else row_peak * LN_2) + tl.log2(total) * LN_2
        store_rows(lse, marked_as_coarse(row_lse) if PRECISION == "tf32" else row_lse, index, owned)
