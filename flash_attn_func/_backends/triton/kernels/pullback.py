"""Curvature, and the backward pass as its simplest case. In the notation of tiled/kernels.py:

    E = M (G V') - delta               dS = P E
    tE = M (tG V' + G tV') - t_delta   tdS = P ((tS - t_lse) E + tE)
    tdQ = scale (tdR K + dR tK)        tdK = scale (tdR' Q + dR' tQ)
    tdV = (P (tS - t_lse) M)' G + (P M)' tG

mods.py and scores.py lead from dS and tdS to dR and tdR. The mask's result is tdS, and a slope's
the sum of -tdS distance. The backward pass is the case where the inputs stand still and tG is the
cotangent.

The formulas are symmetric in (Q, G) and (K, V), so the kernel calls the own pair (x, y) and the
other pair (a, b). It runs once by query for dq and once by key for dk and dv: each result is then
summed within one program. Only captured tensors' gradients take atomics.

For a suspect, the sweep by query first finds the softmax and both deltas, as means of the very
products that it then subtracts them from. Where one key has all the weight they cancel exactly,
as they must: a huge query would magnify what is left.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .bias_gradients import place_in_round, slope_terms, write_mask_gradient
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
from .masks import load_mask, visibility
from .memory import load_rows, load_tile, row_index, store_rows, store_tile
from .mods import mask_mod, mod_curvature, mod_pullback, mod_tangent, score_mod
from .products import accumulate, add_score_products, score_products
from .scores import (
    biased,
    biased_tangent,
    capped,
    capped_curvature,
    capped_pullback,
    capped_tangent,
    distances,
    exponential,
    weights,
)
from .suspects import is_suspect

# A sweep's loops. The first finds a suspect's statistics, while no result takes up registers yet.
_MEASURE, _INTERIOR, _EDGES = map(tl.constexpr, range(3))
_AS_LAUNCHED = tl.constexpr(None)  # stages; Triton 3.2 takes a literal None for a number


@triton.jit
def _along_queries(values: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    return values[None, :] if BY_KEY else values[:, None]


@triton.jit
def _statistics(
    peak: tl.tensor, log2_total: tl.tensor, t_lse: tl.tensor, delta: tl.tensor, t_delta: tl.tensor,
    index: tl.tensor, valid: tl.tensor, BY_KEY: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    return (
        _along_queries(load_rows(peak, index, valid), BY_KEY),
        _along_queries(load_rows(log2_total, index, valid), BY_KEY),
        _along_queries(load_rows(t_lse, index, valid), BY_KEY),
        _along_queries(load_rows(delta, index, valid), BY_KEY),
        _along_queries(load_rows(t_delta, index, valid), BY_KEY),
    )


@triton.jit
def _paired_products(
    own: tl.tensor, t_own: tl.tensor, other: tl.tensor, t_other: tl.tensor,
    OWN_MOVES: tl.constexpr, OTHER_MOVES: tl.constexpr,
    PRECISION: tl.constexpr, BY_KEY: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The tangent of own other'. Every sweep starts with the term in which the query moves."""
    total = tl.zeros((own.shape[0], other.shape[0]), tl.float32)
    if BY_KEY and OTHER_MOVES:
        total = add_score_products(total, own, t_other, PRECISION, BY_KEY, EDGE)
    if OWN_MOVES:
        total = add_score_products(total, t_own, other, PRECISION, BY_KEY, EDGE)
    if not BY_KEY and OTHER_MOVES:
        total = add_score_products(total, own, t_other, PRECISION, BY_KEY, EDGE)
    return total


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
    t_slopes: tl.tensor, t_mask: tl.tensor, t_mask_sharing: tl.int32, T_MASK_HAS_KEYS: tl.constexpr,
    t_mask_batch: tl.int64, t_mask_head: tl.int64, t_mask_row: tl.int64,
    peak: tl.tensor, log2_total: tl.tensor, t_lse: tl.tensor, delta: tl.tensor, t_delta: tl.tensor,
    suspects: tl.tensor, only_suspects: tl.int32,
    dx: tl.tensor, dx_b: tl.int64, dx_s: tl.int32, dx_h: tl.int64,
    dy: tl.tensor, dy_b: tl.int64, dy_s: tl.int32, dy_h: tl.int64,
    dlse: tl.tensor, t_dlse: tl.tensor, d_slopes: tl.tensor, d_key_bias: tl.tensor,
    d_mask: tl.tensor, run: tl.int32, round_first: tl.int32, round_size: tl.int32,
    members: tl.int32, ADD_TO_MASK: tl.constexpr, TO_CAPTURED: tl.constexpr, BY_KEY: tl.constexpr,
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
    captured: tl.tensor, MASK_MOD: tl.constexpr, SCORE_MOD: tl.constexpr, ANY_SIZE: tl.constexpr,
    MASK_HAS_KEYS: tl.constexpr, FLOAT_MASK: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """`t_lse` is None when the scores stand still. Results that are None are left out.

    By query they are dq, `d_mask`, in `d_slopes` a term for each query, and what mods.py adds if
    TO_CAPTURED. By key they are dk, dv, and in `d_key_bias` the sums of tdS over each query head's
    interior and edge tiles. A program then serves `members` query heads, and `own_heads` counts
    such sets.
    """
    program = tl.program_id(0)
    if d_mask is not None:
        program, matrix = place_in_round(tiles, run, round_first, round_size)
    batch, sequence, own_head, first, own_start, own_length, other_start, other_length = locate(
        program, tiles, own_heads, sequences,
        own_tokens, other_tokens, own_offsets, other_offsets, OWN, BY_KEY,
    )  # fmt: skip
    diagonal, low, high = band(
        sequence, own_length, other_length, q_offsets, q_offset, ends_aligned, before, after, BY_KEY
    )
    begin, end, inner_begin, inner_end = reach(
        first, own_length, other_length, low, high, OWN, OTHER
    )
    owned = first + tl.arange(0, OWN) < own_length
    own, tile = own_start + first, own_tile(program, tiles, BY_KEY)
    TO_BIAS: tl.constexpr = (d_mask is not None or d_key_bias is not None) or d_slopes is not None
    TO_SCORES: tl.constexpr = (dx is not None or TO_BIAS) or TO_CAPTURED

    if BY_KEY:
        served, x_head = members, own_head * members // group
        own_hash = load_rows(key_hashes, batch * own_tokens + own, owned)
    else:
        served, x_head = 1, own_head
        own_index = row_index(own_tokens, own_heads, batch, own, own_head)
        own_hash = load_rows(query_hashes, own_index, owned)
        row_t_lse = load_rows(t_lse, own_index, owned)[:, None]
    heads = own_heads * served  # of the queries
    suspect = is_suspect(suspects, batch, heads, own_head * served, group)
    if (only_suspects != 0) & (suspect == 0):
        return
    xs = load_tile(x, x_b, x_s, x_h, batch, own, x_head, owned, DIM, WIDTH)
    txs = load_tile(tx, tx_b, tx_s, tx_h, batch, own, x_head, owned, DIM, WIDTH)
    ys = load_tile(y, y_b, y_s, y_h, batch, own, x_head, owned, V_DIM, V_WIDTH)
    tys = load_tile(ty, ty_b, ty_s, ty_h, batch, own, x_head, owned, V_DIM, V_WIDTH)
    x_result = tl.zeros((OWN, WIDTH), tl.float32)
    y_result = tl.zeros((OWN, V_WIDTH), tl.float32)
    moment, total = tl.zeros((OWN,), tl.float32), tl.zeros((OWN,), tl.float32)
    mean_distance = tl.zeros((OWN,), tl.float32)
    top, mass = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    sum_e, sum_t_e = tl.zeros((OWN,), tl.float32), tl.zeros((OWN,), tl.float32)
    drift = tl.zeros((OWN,), tl.float32)  # r(P (tS - t_lse)), which is t_lse's rounding

    for TURN in tl.static_range(_INTERIOR if BY_KEY else _MEASURE, _EDGES + 1):
        for member in range(served):
            head = own_head * served + member
            other_head = head if BY_KEY else head // group
            slope_index = sequence * heads + head
            row = plan_row(batch, head, plan_sharing, plan_heads)
            entry, entry_last = plan_entry(row, tile, tiles, other_tokens, OTHER)
            edges = planned_edges(plan, entry)
            _own_flags, flags = seen_rows(
                row, own_tokens, other_tokens, own_start, other_start, BY_KEY
            )
            key_sums = tl.zeros((OWN,), tl.float32)
            count = tile_count(
                plan, entry, begin, end, inner_begin, inner_end, suspect, OTHER, TURN != _INTERIOR
            )
            if TURN == _MEASURE:
                count = tl.where(suspect, count, 0)
            for n in tl.range(count, num_stages=1 if TURN == _MEASURE else _AS_LAUNCHED.value):
                token, valid = nth_tile(
                    n, plan, entry, entry_last, edges, seen, flags,
                    begin, end, inner_begin, inner_end, suspect, OTHER, TURN != _INTERIOR,
                )  # fmt: skip
                at = other_start + token
                as_ = load_tile(a, a_b, a_s, a_h, batch, at, other_head, valid, DIM, WIDTH)
                tas = load_tile(ta, ta_b, ta_s, ta_h, batch, at, other_head, valid, DIM, WIDTH)
                bs = load_tile(b, b_b, b_s, b_h, batch, at, other_head, valid, V_DIM, V_WIDTH)
                tbs = load_tile(tb, tb_b, tb_s, tb_h, batch, at, other_head, valid, V_DIM, V_WIDTH)
                if BY_KEY:
                    index = row_index(other_tokens, heads, batch, at, head)
                    row_peak, row_total, row_t_lse, row_delta, row_t_delta = _statistics(
                        peak, log2_total, t_lse, delta, t_delta, index, valid, BY_KEY
                    )
                visible, bias = visibility(
                    batch, head, first, token, valid, own_length, other_length, low, high,
                    own_segments, other_segments,
                    mask, mask_sharing, mask_batch, mask_head, mask_row,
                    MASK_HAS_KEYS, FLOAT_MASK, OWN, BY_KEY, TURN != _INTERIOR,
                )  # fmt: skip
                if MASK_MOD and TURN != _INTERIOR:
                    visible = mask_mod(
                        visible, batch, sequence, head, first, token, captured, BY_KEY
                    )
                distance = distances(first, token, diagonal, slopes, OWN, OTHER)
                raw = score_products(xs, as_, PRECISION, BY_KEY, TURN != _INTERIOR)
                z, tanh = capped(raw, scale, softcap, COARSE_TANH, ANY_SIZE, TURN != _INTERIOR)
                s = z
                if SCORE_MOD:
                    s = score_mod(z, batch, sequence, head, first, token, captured, BY_KEY)
                s = biased(s, visible, bias, distance, slopes, slope_index, FLOAT_MASK, ANY_SIZE)
                if TURN == _MEASURE:
                    new_peak = tl.maximum(top, tl.max(s, 1))
                    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
                    p = exponential(s - shift[:, None], ANY_SIZE)
                    decay, top = exponential(top - shift, ANY_SIZE), new_peak
                else:
                    p = weights(s, row_peak, row_total, ANY_SIZE, TURN != _INTERIOR)
                if SCORE_MOD:  # its -inf can leave a row without a key, unknown to the survey
                    visible = (s != float("-inf")) & owned[:, None]
                    p = tl.where(visible, p, 0.0)
                if BY_KEY:
                    keep = kept(own_hash, query_hashes, index, valid, threshold)
                else:
                    keep = kept(own_hash, key_hashes, batch * other_tokens + at, valid, threshold)

                if t_lse is not None:
                    t_raw = _paired_products(
                        xs,
                        txs,
                        as_,
                        tas,
                        tx is not None,
                        ta is not None,
                        PRECISION,
                        BY_KEY,
                        TURN != _INTERIOR,
                    )
                    t_bias = load_mask(
                        t_mask, t_mask_sharing, t_mask_batch, t_mask_head, t_mask_row, batch, head,
                        first, token, own_length, other_length, T_MASK_HAS_KEYS, OWN, OTHER, BY_KEY,
                    )  # fmt: skip
                    t_z = capped_tangent(t_raw, tanh, scale, softcap, TURN != _INTERIOR)
                    t_s = t_z
                    if SCORE_MOD:
                        t_s = mod_tangent(
                            visible, z, t_z, batch, sequence, head, first, token, captured, BY_KEY
                        )
                    t_s = biased_tangent(
                        t_s, visible, t_bias, distance, t_mask, t_slopes, slope_index
                    )
                    centred = t_s - row_t_lse

                if dy is not None:
                    if t_lse is not None:
                        t_p = tl.where(keep, p * centred, 0.0)
                        y_result = accumulate(y_result, t_p, bs, PRECISION)
                    if tb is not None:
                        dropped = tl.where(keep, p, 0.0)
                        y_result = accumulate(y_result, dropped, tbs, PRECISION)

                if TO_SCORES or TURN == _MEASURE:
                    t_e = _paired_products(
                        ys, tys, bs, tbs, ty is not None and b is not None,
                        y is not None and tb is not None, PRECISION, BY_KEY, TURN != _INTERIOR,
                    )  # fmt: skip
                    if key_hashes is not None:
                        t_e = tl.where(keep, t_e * keep_scale, 0.0)

                if TURN == _MEASURE:
                    mass = mass * decay + tl.sum(p, 1)
                    if t_lse is not None:
                        e = score_products(ys, bs, PRECISION, BY_KEY, TURN != _INTERIOR)
                        if key_hashes is not None:
                            e = tl.where(keep, e * keep_scale, 0.0)
                        sum_e = sum_e * decay + tl.sum(p * e, 1)
                        drift = drift * decay + tl.sum(p * centred, 1)
                        t_e += centred * e
                    sum_t_e = sum_t_e * decay + tl.sum(p * t_e, 1)
                elif TO_SCORES:
                    t_e -= row_t_delta
                    if t_lse is None:
                        td_s = p * t_e
                        td_z = td_s
                        if SCORE_MOD:
                            td_z = mod_pullback(
                                visible, z, td_s,
                                batch, sequence, head, first, token, captured, BY_KEY, TO_CAPTURED,
                            )  # fmt: skip
                        td_r = capped_pullback(td_z, tanh, softcap)
                    else:
                        e = score_products(ys, bs, PRECISION, BY_KEY, TURN != _INTERIOR)
                        if key_hashes is not None:
                            e = tl.where(keep, e * keep_scale, 0.0)
                        e -= row_delta
                        d_s = p * e
                        d_z = d_s
                        if SCORE_MOD:
                            d_z = mod_pullback(
                                visible, z, d_s,
                                batch, sequence, head, first, token, captured, BY_KEY, False,
                            )  # fmt: skip
                        if dx is not None and ta is not None:
                            d_r = capped_pullback(d_z, tanh, softcap)
                            x_result = accumulate(x_result, d_r, tas, PRECISION)
                        td_s = p * (t_e + centred * e)
                        td_z = td_s
                        if SCORE_MOD:
                            td_z = mod_curvature(
                                visible, z, t_z, d_s, td_s,
                                batch, sequence, head, first, token, captured, BY_KEY, TO_CAPTURED,
                            )  # fmt: skip
                        td_r = capped_curvature(td_z, d_z, t_raw, tanh, scale, softcap)
                    if dx is not None:
                        x_result = accumulate(x_result, td_r, as_, PRECISION)

                if TO_BIAS and TURN != _MEASURE:
                    td_s = tl.where(visible, td_s, 0.0)
                    if d_mask is not None:
                        write_mask_gradient(
                            d_mask, matrix, td_s, first, token, own_length, other_length,
                            ADD_TO_MASK,
                        )  # fmt: skip
                    if d_key_bias is not None:
                        key_sums += tl.sum(td_s, 1)
                    if d_slopes is not None:
                        moment += tl.sum(td_s * distance, 1)
                        total += tl.sum(td_s, 1)
                        mean_distance += tl.sum(p * distance, 1)
            if d_key_bias is not None:
                sums_index = row_index(
                    own_tokens, 2 * heads, batch, own, 2 * head + (TURN - _INTERIOR)
                )
                store_rows(d_key_bias, key_sums, sums_index, owned)
        if TURN == _MEASURE:
            mass = tl.where(mass == 0, 1.0, mass)
            found = first + tl.arange(0, OWN) < tl.where(suspect, own_length, 0)
            store_rows(peak, top, own_index, found)
            store_rows(log2_total, tl.log2(mass), own_index, found)
            if delta is not None:
                mean = sum_e / mass - load_rows(dlse, own_index, owned)
                store_rows(delta, mean, own_index, found)
            if t_delta is not None:
                mean = (sum_t_e - drift * sum_e / mass) / mass - load_rows(t_dlse, own_index, owned)
                store_rows(t_delta, mean, own_index, found)
            tl.debug_barrier()  # another thread may have stored a row
            row_peak, row_total, row_t_lse, row_delta, row_t_delta = _statistics(
                peak, log2_total, t_lse, delta, t_delta, own_index, owned, BY_KEY
            )

    # An own token that takes no part may hold NaN, which has stayed within its row of the results.
    live = tl.zeros((OWN,), tl.int32) != 0
    for member in range(served):
        row = plan_row(batch, own_head * served + member, plan_sharing, plan_heads)
        own_flags, _flags = seen_rows(row, own_tokens, other_tokens, own_start, other_start, BY_KEY)
        live |= takes_part(seen, own_flags, first, owned, other_length, low, high)
    if dx is not None:
        x_result = tl.where(live[:, None], x_result * scale, 0.0)
        store_tile(dx, dx_b, dx_s, dx_h, batch, own, own_head, owned, x_result, DIM)
    if dy is not None:
        y_result = tl.where(live[:, None], y_result * keep_scale, 0.0)
        store_tile(dy, dy_b, dy_s, dy_h, batch, own, own_head, owned, y_result, V_DIM)
    if d_slopes is not None:
        terms = slope_terms(moment, total, mean_distance, load_rows(t_dlse, own_index, owned))
        store_rows(d_slopes, tl.where(live, terms, 0.0), own_index, owned)
