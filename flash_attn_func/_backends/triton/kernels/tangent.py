"""The tangents of out and lse, in the notation of tiled/kernels.py:

t_lse = r(P tS)     tO = (P tS M) V + (P M) tV - t_lse O
"""

from __future__ import annotations

import triton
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
    tile_count,
)
from .masks import load_mask, visibility
from .memory import load_rows, load_tile, row_index, store_rows, store_tile
from .mods import mask_mod, mod_tangent, score_mod
from .pages import load_keys, page_places
from .products import accumulate, add_score_products, score_products
from .scores import biased, biased_tangent, capped, capped_tangent, distances, weights
from .suspects import is_suspect, load_outputs


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x with as many digits as a tensor core keeps. Two conversions would cost as much as exp."""
    big = x * (2.0**16 if dtype == tl.bfloat16 else 2.0**13)
    return (big + x) - big


@kernel
def tangent(
    q: tl.tensor, q_b: tl.int64, q_s: tl.int32, q_h: tl.int64,
    k: tl.tensor, k_b: tl.int64, k_s: tl.int32, k_h: tl.int64,
    v: tl.tensor, v_b: tl.int64, v_s: tl.int32, v_h: tl.int64,
    tq: tl.tensor, tq_b: tl.int64, tq_s: tl.int32, tq_h: tl.int64,
    tk: tl.tensor, tk_b: tl.int64, tk_s: tl.int32, tk_h: tl.int64,
    tv: tl.tensor, tv_b: tl.int64, tv_s: tl.int32, tv_h: tl.int64,
    t_slopes: tl.tensor, t_mask: tl.tensor, t_mask_sharing: tl.int32, T_MASK_HAS_KEYS: tl.constexpr,
    t_mask_batch: tl.int64, t_mask_head: tl.int64, t_mask_row: tl.int64,
    out: tl.tensor, out_b: tl.int64, out_s: tl.int32, out_h: tl.int64,
    redone: tl.tensor, redone_b: tl.int64, redone_s: tl.int32, redone_h: tl.int64,
    t_out: tl.tensor, t_out_b: tl.int64, t_out_s: tl.int32, t_out_h: tl.int64,
    peak: tl.tensor, log2_total: tl.tensor, t_lse: tl.tensor,
    suspects: tl.tensor, only_suspects: tl.int32,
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
    """`out` is None when the scores stand still.

    A launch for `only_suspects` follows one for all, and takes that one's t_lse out of tS. Huge
    scores have huge tangents, whose common part would otherwise drown the rest.
    """
    batch, sequence, head, first, own_start, own_length, other_start, other_length = locate(
        tl.program_id(0), tiles, own_heads, sequences,
        own_tokens, other_tokens, own_offsets, other_offsets, OWN, False,
    )  # fmt: skip
    suspect = is_suspect(suspects, batch, own_heads, head, group)
    if (only_suspects != 0) & (suspect == 0):
        return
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
    _own_flags, flags = seen_rows(row, own_tokens, other_tokens, own_start, other_start, False)
    slope_index = sequence * own_heads + head
    index = row_index(own_tokens, own_heads, batch, query, head)

    queries = load_tile(q, q_b, q_s, q_h, batch, query, head, owned, DIM, WIDTH)
    t_queries = load_tile(tq, tq_b, tq_s, tq_h, batch, query, head, owned, DIM, WIDTH)
    row_peak = load_rows(peak, index, owned)
    row_total = load_rows(log2_total, index, owned)
    own_hash = load_rows(query_hashes, index, owned)
    centre = tl.zeros((OWN,), tl.float32)
    if only_suspects != 0:
        centre = load_rows(t_lse, index, owned)
    mean = tl.zeros((OWN,), tl.float32)
    # The sum of P tS as the product with V rounds it, so that what tS has in common cancels.
    rounded_mean = tl.zeros((OWN,), tl.float32)
    result = tl.zeros((OWN, V_WIDTH), tl.float32)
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
            raw = score_products(queries, keys, PRECISION, False, EDGE)
            t_raw = tl.zeros((OWN, OTHER), tl.float32)
            if tq is not None:
                t_raw = add_score_products(t_raw, t_queries, keys, PRECISION, False, EDGE)
            if tk is not None:
                t_keys = load_keys(
                    tk, tk_b, tk_s, tk_h, batch, key, kv_head, valid,
                    block_table, blocks, slots, DIM, WIDTH,
                )  # fmt: skip
                t_raw = add_score_products(t_raw, queries, t_keys, PRECISION, False, EDGE)
            distance = distances(first, token, diagonal, slopes, OWN, OTHER)
            z, tanh = capped(raw, scale, softcap, COARSE_TANH, ANY_SIZE, EDGE)
            s = z
            if SCORE_MOD:
                s = score_mod(z, batch, sequence, head, first, token, captured, False)
            s = biased(s, visible, bias, distance, slopes, slope_index, FLOAT_MASK, ANY_SIZE)
            p = weights(s, row_peak[:, None], row_total[:, None], ANY_SIZE, EDGE)
            keep = kept(own_hash, key_hashes, batch * other_tokens + key, valid, threshold)
            if out is not None:
                t_bias = load_mask(
                    t_mask, t_mask_sharing, t_mask_batch, t_mask_head, t_mask_row, batch, head,
                    first, token, own_length, other_length, T_MASK_HAS_KEYS, OWN, OTHER, False,
                )  # fmt: skip
                t_s = capped_tangent(t_raw, tanh, scale, softcap, EDGE)
                if SCORE_MOD:
                    visible = s != float("-inf")
                    t_s = mod_tangent(
                        visible, z, t_s, batch, sequence, head, first, token, captured, False
                    )
                t_s = biased_tangent(t_s, visible, t_bias, distance, t_mask, t_slopes, slope_index)
                if EDGE:
                    t_s -= centre[:, None]
                moved = p * t_s
                mean += tl.sum(moved, 1)
                if PRECISION == "tf32" or keys.dtype != tl.float32:
                    moved = _rounded(moved, keys.dtype)
                rounded_mean += tl.sum(moved, 1)
                values = load_keys(
                    v, v_b, v_s, v_h, batch, key, kv_head, valid,
                    block_table, blocks, slots, V_DIM, V_WIDTH,
                )  # fmt: skip
                result = accumulate(result, tl.where(keep, moved, 0.0), values, PRECISION)
            if tv is not None:
                t_values = load_keys(
                    tv, tv_b, tv_s, tv_h, batch, key, kv_head, valid,
                    block_table, blocks, slots, V_DIM, V_WIDTH,
                )  # fmt: skip
                result = accumulate(result, tl.where(keep, p, 0.0), t_values, PRECISION)

    result *= keep_scale
    if out is not None:
        result -= rounded_mean[:, None] * load_outputs(
            out, out_b, out_s, out_h, redone, redone_b, redone_s, redone_h,
            suspect, batch, query, head, owned, V_DIM, V_WIDTH,
        )  # fmt: skip
    no_key = row_peak + row_total == float("-inf")  # such a row is NaN by now
    result = tl.where(no_key[:, None], 0.0, result)
    store_tile(t_out, t_out_b, t_out_s, t_out_h, batch, query, head, owned, result, V_DIM)
    store_rows(t_lse, tl.where(no_key, 0.0, centre + mean), index, owned)
