"""Curvature, and the backward pass as its simplest case. In the notation of tiled/kernels.py:

    E = M (G V') - delta               dS = P E
    tE = M (tG V' + G tV') - t_delta   tdS = P ((tS - t_lse) E + tE)
    dZ = (1 - T^2) dS                  tdZ = (1 - T^2) (tdS - 2 T tZ dS / c)
    tdQ = scale (tdZ K + dZ tK)        tdK = scale (tdZ' Q + dZ' tQ)
    tdV = (P (tS - t_lse) M)' G + (P M)' tG

The backward pass is the case where the inputs stand still and tG is the cotangent.

The formulas are symmetric in (Q, G) and (K, V), so the kernel calls the own pair (x, y) and the
other pair (a, b). It runs once by query for dq and once by key for dk and dv: each result is then
summed within one program, without atomics.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .entry import kernel
from .geometry import band, locate, nth_tile, plan_entry, plan_row, reach, takes_part, tile_count
from .memory import load_rows, load_tile, row_index, store_tile
from .scores import (
    accumulate,
    add_products,
    along_queries,
    kept,
    products,
    scores,
    through_tanh,
    visibility,
    weights,
)


@triton.jit
def _statistics(
    lse: tl.tensor, log2_total: tl.tensor, t_lse: tl.tensor, delta: tl.tensor, t_delta: tl.tensor,
    index: tl.tensor, valid: tl.tensor, BY_KEY: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    return (
        along_queries(load_rows(lse, index, valid), BY_KEY),
        along_queries(load_rows(log2_total, index, valid), BY_KEY),
        along_queries(load_rows(t_lse, index, valid), BY_KEY),
        along_queries(load_rows(delta, index, valid), BY_KEY),
        along_queries(load_rows(t_delta, index, valid), BY_KEY),
    )


@kernel
def pullback(
    x: tl.tensor, x_b: tl.int64, x_s: tl.int32, x_h: tl.int64,
    y: tl.tensor, y_b: tl.int64, y_s: tl.int32, y_h: tl.int64,
    tx: tl.tensor, tx_b: tl.int64, tx_s: tl.int32, tx_h: tl.int64,
    ty: tl.tensor, ty_b: tl.int64, ty_s: tl.int32, ty_h: tl.int64,
    a: tl.tensor, a_b: tl.int64, a_s: tl.int32, a_h: tl.int64,
    b: tl.tensor, b_b: tl.int64, b_s: tl.int32, b_h: tl.int64,
    ta: tl.tensor, ta_b: tl.int64, ta_s: tl.int32, ta_h: tl.int64,
    tb: tl.tensor, tb_b: tl.int64, tb_s: tl.int32, tb_h: tl.int64,
    lse: tl.tensor, log2_total: tl.tensor, t_lse: tl.tensor, delta: tl.tensor, t_delta: tl.tensor,
    dx: tl.tensor, dy: tl.tensor, BY_KEY: tl.constexpr,
    group: tl.int32, scale: tl.tensor, softcap: tl.tensor, slopes: tl.tensor,
    seeds: tl.tensor, threshold: tl.int32, keep_scale: tl.tensor, PRECISION: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    tiles: tl.int32, own_heads: tl.int32, sequences: tl.int32,
    own_tokens: tl.int32, other_tokens: tl.int32, own_offsets: tl.tensor, other_offsets: tl.tensor,
    q_offsets: tl.tensor, q_offset: tl.int64, ends_aligned: tl.int32,
    before: tl.int64, after: tl.int64, own_segments: tl.tensor, other_segments: tl.tensor,
    mask: tl.tensor, mask_sharing: tl.int32,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    plan: tl.tensor, seen: tl.tensor, plan_sharing: tl.int32, plan_heads: tl.int32,
    MASK_HAS_KEYS: tl.constexpr, FLOAT_MASK: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """`t_lse` is None when the scores stand still, and dy, which is dv, when it runs by query."""
    batch, sequence, own_head, first, own_start, own_length, other_start, other_length = locate(
        tiles, own_heads, sequences, own_tokens, other_tokens, own_offsets, other_offsets,
        OWN, BY_KEY,
    )  # fmt: skip
    diagonal, low, high = band(
        sequence, own_length, other_length, q_offsets, q_offset, ends_aligned, before, after, BY_KEY
    )
    begin, end, inner_begin, inner_end = reach(
        first, own_length, other_length, low, high, OWN, OTHER
    )
    owned = first + tl.arange(0, OWN) < own_length
    own = own_start + first

    xs = load_tile(x, x_b, x_s, x_h, batch, own, own_head, owned, DIM, WIDTH)
    txs = load_tile(tx, tx_b, tx_s, tx_h, batch, own, own_head, owned, DIM, WIDTH)
    ys = load_tile(y, y_b, y_s, y_h, batch, own, own_head, owned, V_DIM, V_WIDTH)
    tys = load_tile(ty, ty_b, ty_s, ty_h, batch, own, own_head, owned, V_DIM, V_WIDTH)
    if BY_KEY:
        heads, members = own_heads * group, group
    else:
        heads, members = own_heads, 1
        row_lse, row_total, row_t_lse, row_delta, row_t_delta = _statistics(
            lse, log2_total, t_lse, delta, t_delta,
            row_index(own_tokens, heads, batch, own, own_head), owned, BY_KEY,
        )  # fmt: skip
    x_result = tl.zeros((OWN, WIDTH), tl.float32)
    y_result = tl.zeros((OWN, V_WIDTH), tl.float32)

    for EDGE in tl.static_range(2):
        for member in range(members):
            head = own_head * members + member  # of the queries
            other_head = head if BY_KEY else head // group
            row = plan_row(batch, head, plan_sharing, plan_heads)
            entry, entry_last, flags = plan_entry(
                row, first, tiles, own_tokens, other_tokens, OWN, OTHER
            )
            count = tile_count(plan, entry, begin, end, inner_begin, inner_end, OTHER, EDGE)
            for n in range(count):
                token, valid = nth_tile(
                    n, plan, entry, entry_last, seen, flags,
                    begin, end, inner_begin, inner_end, OTHER, EDGE,
                )  # fmt: skip
                at = other_start + token
                as_ = load_tile(a, a_b, a_s, a_h, batch, at, other_head, valid, DIM, WIDTH)
                tas = load_tile(ta, ta_b, ta_s, ta_h, batch, at, other_head, valid, DIM, WIDTH)
                bs = load_tile(b, b_b, b_s, b_h, batch, at, other_head, valid, V_DIM, V_WIDTH)
                tbs = load_tile(tb, tb_b, tb_s, tb_h, batch, at, other_head, valid, V_DIM, V_WIDTH)
                if BY_KEY:
                    row_lse, row_total, row_t_lse, row_delta, row_t_delta = _statistics(
                        lse, log2_total, t_lse, delta, t_delta,
                        row_index(other_tokens, heads, batch, at, head), valid, BY_KEY,
                    )  # fmt: skip
                visible, bias = visibility(
                    batch, head, first, token, valid, own_length, other_length, low, high,
                    own_segments, other_segments,
                    mask, mask_sharing, mask_batch, mask_head, mask_row,
                    MASK_HAS_KEYS, FLOAT_MASK, OWN, BY_KEY, EDGE,
                )  # fmt: skip
                s, tanh = scores(
                    products(xs, as_, PRECISION), visible, bias, scale, softcap,
                    slopes, sequence * heads + head, first, token, diagonal, FLOAT_MASK,
                )  # fmt: skip
                p = weights(s, row_lse, row_total, FLOAT_MASK)
                keep = kept(seeds, threshold, batch, head, own, at, OWN, OTHER, BY_KEY)

                t_z = tl.zeros((OWN, OTHER), tl.float32)
                if tx is not None:
                    t_z = add_products(t_z, txs, as_, PRECISION)
                if ta is not None:
                    t_z = add_products(t_z, xs, tas, PRECISION)
                t_z *= scale
                centred = through_tanh(t_z, tanh, softcap) - row_t_lse

                if dy is not None:
                    if t_lse is not None:
                        t_p = tl.where(keep, p * centred, 0.0)
                        y_result = accumulate(y_result, t_p, bs, PRECISION)
                    if tb is not None:
                        dropped = tl.where(keep, p, 0.0)
                        y_result = accumulate(y_result, dropped, tbs, PRECISION)

                if dx is not None:
                    t_e = tl.zeros((OWN, OTHER), tl.float32)
                    if ty is not None and b is not None:
                        t_e = add_products(t_e, tys, bs, PRECISION)
                    if y is not None and tb is not None:
                        t_e = add_products(t_e, ys, tbs, PRECISION)
                    if seeds is not None:
                        t_e = tl.where(keep, t_e * keep_scale, 0.0)
                    t_e -= row_t_delta
                    if t_lse is not None:
                        e = products(ys, bs, PRECISION)
                        if seeds is not None:
                            e = tl.where(keep, e * keep_scale, 0.0)
                        e -= row_delta
                        if softcap is not None:
                            centred -= tanh * t_z * (2.0 / softcap)
                        t_e += centred * e
                        if ta is not None:
                            d_z = through_tanh(p * e, tanh, softcap)
                            x_result = accumulate(x_result, d_z, tas, PRECISION)
                    td_z = through_tanh(p * t_e, tanh, softcap)
                    x_result = accumulate(x_result, td_z, as_, PRECISION)

    # An own token that takes no part may hold NaN, which has stayed within its row of the results.
    live = tl.zeros((OWN,), tl.int32) != 0
    for member in range(members):
        row = plan_row(batch, own_head * members + member, plan_sharing, plan_heads)
        _, _, flags = plan_entry(row, first, tiles, own_tokens, other_tokens, OWN, OTHER)
        live |= takes_part(seen, flags, first, owned, other_length, low, high)
    if dx is not None:
        x_result = tl.where(live[:, None], x_result * scale, 0.0)
        store_tile(dx, x_result, own_tokens, own_heads, batch, own, own_head, owned, DIM)
    if dy is not None:
        y_result = tl.where(live[:, None], y_result * keep_scale, 0.0)
        store_tile(dy, y_result, own_tokens, own_heads, batch, own, own_head, owned, V_DIM)
