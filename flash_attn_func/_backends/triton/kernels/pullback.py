"""Curvature, and the backward pass as its simplest case. In the notation of tiled/kernels.py:

    E = M (G V') - delta               dS = P E
    tE = M (tG V' + G tV') - t_delta   tdS = P ((tS - t_lse) E + tE)
    tdQ = scale (tdR K + dR tK)        tdK = scale (tdR' Q + dR' tQ)
    tdV = (P (tS - t_lse) M)' G + (P M)' tG

mods.py and scores.py lead from dS and tdS to dR and tdR. The mask's result is tdS, and a slope's
the sum of -tdS distance. The backward pass is the case where the inputs stand still and tG is the
cotangent. While the scores move, one more product gives each of the gradients themselves:

    dQ = scale dR K     dK = scale dR' Q     dV = (P M)' G

The formulas are symmetric in (Q, G) and (K, V), so the kernel calls the own pair (x, y) and the
other pair (a, b). It runs once by query for dq and once by key for dk and dv: each result is then
summed within one program. Only captured tensors' gradients take atomics.

For a suspect, the sweep by query first finds the softmax and both deltas, as means of the very
products that it then subtracts them from. Where one key has all the weight they cancel exactly,
as they must: a huge query would magnify what is left.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import (
    BiasGradients,
    BiasTangent,
    Deltas,
    Dim,
    Dropout,
    Operand,
    Pairs,
    Program,
    Scoring,
    Softmax,
    Tiling,
)
from .bias_gradients import place_in_round, slope_terms, write_mask_gradient
from .dropout import kept, own_hashes
from .geometry import (
    band_of,
    locate,
    nth_tile,
    other_rows,
    own_rows,
    route_of,
    takes_part,
    tile_count,
)
from .masks import visibility
from .memory import Rows, load_rows, load_tile, row_index, store_rows, store_tile
from .mods import coordinates
from .products import accumulate, add_score_products, score_products
from .scores import (
    capped_curvature,
    online_weights,
    score_tangents,
    scores_of,
    through_tanh,
    weights,
)
from .suspects import is_suspect

# A sweep's loops. The first finds a suspect's statistics, while no result takes up registers yet.
_MEASURE, _INTERIOR, _EDGES = map(tl.constexpr, range(3))


class _Statistics(NamedTuple):
    """Each lies along the queries' axis of a tile."""

    peak: tl.tensor
    log2_total: tl.tensor
    t_lse: tl.tensor
    delta: tl.tensor
    t_delta: tl.tensor


@triton.jit
def _along_queries(values: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    return values[None, :] if BY_KEY else values[:, None]


@triton.jit
def _statistics(
    softmax: Softmax, deltas: Deltas, index: tl.tensor, valid: tl.tensor, BY_KEY: tl.constexpr
) -> _Statistics:
    return _Statistics(
        _along_queries(load_rows(softmax.peak, index, valid), BY_KEY),
        _along_queries(load_rows(softmax.log2_total, index, valid), BY_KEY),
        _along_queries(load_rows(deltas.t_lse, index, valid), BY_KEY),
        _along_queries(load_rows(deltas.delta, index, valid), BY_KEY),
        _along_queries(load_rows(deltas.t_delta, index, valid), BY_KEY),
    )


@triton.jit
def _dropped(e: tl.tensor, keep: tl.tensor, dropout: Dropout) -> tl.tensor:
    """M e."""
    if dropout.key_hashes is not None:
        e = tl.where(keep, e * dropout.keep_scale, 0.0)
    return e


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


@triton.jit
def _store_result(x: Operand, result: tl.tensor, live: tl.tensor, rows: Rows, dim: Dim) -> None:
    if x.tensor is not None:
        store_tile(x, tl.where(live[:, None], result, 0.0), rows, dim)


@triton.jit
def pullback(
    x: Operand, y: Operand, tx: Operand, ty: Operand,
    dx: Operand, dy: Operand, dx_0: Operand, dy_0: Operand,
    a: Operand, b: Operand, ta: Operand, tb: Operand, t_bias: BiasTangent, d_bias: BiasGradients,
    softmax: Softmax, deltas: Deltas, only_suspects: tl.int32,
    pairs: Pairs, tiling: Tiling, scoring: Scoring, dropout: Dropout, program: Program,
    group: tl.int32, dim: Dim, v_dim: Dim, members: tl.int32, TO_CAPTURED: tl.constexpr,
) -> None:  # fmt: skip
    """Results that are absent are left out. dx_0 and dy_0 have dx and dy for their tangents.

    By query they are dq, `d_bias`, and what mods.py adds if TO_CAPTURED. By key they are dk, dv and
    `d_bias`. A program then serves `members` query heads, and the tiling's heads count such sets.
    """
    OWN: tl.constexpr = tiling.OWN
    BY_KEY: tl.constexpr = pairs.BY_KEY
    PRECISION: tl.constexpr = scoring.PRECISION
    SCORE_MOD: tl.constexpr = program.score_mod is not None
    SCORES_MOVE: tl.constexpr = deltas.t_lse is not None
    TO_MASK: tl.constexpr = d_bias.mask.gradient is not None
    TO_BIAS: tl.constexpr = TO_MASK or (d_bias.key_sums is not None or d_bias.slopes is not None)
    TO_SCORES: tl.constexpr = dx.tensor is not None or (TO_BIAS or TO_CAPTURED)

    number = tl.program_id(0)
    if TO_MASK:
        number, matrix = place_in_round(tiling.tiles, d_bias.mask)
    own = locate(number, tiling.tiles, tiling.heads, OWN, pairs.tokens, BY_KEY)
    if BY_KEY:
        served, x_head = members, own.head * members // group
    else:
        served, x_head = 1, own.head
    heads = tiling.heads * served  # of the queries
    suspect = is_suspect(softmax.suspects, own.batch, heads, own.head * served, group)
    if (only_suspects != 0) & (suspect == 0):
        return
    band, rows = band_of(own, pairs, OWN, tiling.OTHER), own_rows(own, x_head, OWN)
    own_hash, owned = own_hashes(rows, heads, pairs, dropout), rows.valid
    if not BY_KEY:
        own_index = row_index(rows, heads, pairs.tokens.own)
        known = _statistics(softmax, deltas, own_index, owned, BY_KEY)
    xs, txs = load_tile(x, rows, dim), load_tile(tx, rows, dim)
    ys, tys = load_tile(y, rows, v_dim), load_tile(ty, rows, v_dim)
    x_result = tl.zeros((OWN, dim.WIDTH), tl.float32)
    y_result = tl.zeros((OWN, v_dim.WIDTH), tl.float32)
    x_result_0 = tl.zeros((OWN, dim.WIDTH), tl.float32)
    y_result_0 = tl.zeros((OWN, v_dim.WIDTH), tl.float32)
    moment, total = tl.zeros((OWN,), tl.float32), tl.zeros((OWN,), tl.float32)
    mean_distance = tl.zeros((OWN,), tl.float32)
    top, mass = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    sum_e, sum_t_e = tl.zeros((OWN,), tl.float32), tl.zeros((OWN,), tl.float32)
    drift = tl.zeros((OWN,), tl.float32)  # r(P (tS - t_lse)), which is t_lse's rounding

    for TURN in tl.static_range(_INTERIOR if BY_KEY else _MEASURE, _EDGES + 1):
        for member in range(served):
            head = own.head * served + member
            other_head = head if BY_KEY else head // group
            route = route_of(own, band, head, suspect, pairs, tiling)
            key_sums = tl.zeros((OWN,), tl.float32)
            count = tile_count(route, tiling, TURN != _INTERIOR)
            if TURN == _MEASURE:
                count = tl.where(suspect, count, 0)
            for n in tl.range(count, num_stages=1 if TURN == _MEASURE else None):
                tile = nth_tile(n, route, tiling, TURN != _INTERIOR)
                others = other_rows(tile, other_head)
                as_, tas = load_tile(a, others, dim), load_tile(ta, others, dim)
                bs, tbs = load_tile(b, others, v_dim), load_tile(tb, others, v_dim)
                if BY_KEY:
                    index = row_index(others, heads, pairs.tokens.other)
                    known = _statistics(softmax, deltas, index, tile.valid, BY_KEY)
                shown = visibility(tile, pairs, program, OWN, TURN != _INTERIOR)
                raw = score_products(xs, as_, PRECISION, BY_KEY, TURN != _INTERIOR)
                scores = scores_of(raw, shown, tile, pairs, scoring, program, TURN != _INTERIOR)
                if TURN == _MEASURE:
                    top, p, decay = online_weights(scores.s, top, scoring.ANY_SIZE)
                else:
                    p = weights(
                        scores.s, known.peak, known.log2_total, scoring.ANY_SIZE, TURN != _INTERIOR
                    )
                visible = shown.visible
                if SCORE_MOD:  # its -inf can leave a row without a key, unknown to the survey
                    visible = (scores.s != float("-inf")) & owned[:, None]
                    p = tl.where(visible, p, 0.0)
                    at = coordinates(tile, OWN, BY_KEY)
                keep = kept(own_hash, others, heads, pairs, dropout)

                if SCORES_MOVE:
                    t_raw = _paired_products(
                        xs, txs, as_, tas, tx.tensor is not None, ta.tensor is not None,
                        PRECISION, BY_KEY, TURN != _INTERIOR,
                    )  # fmt: skip
                    t_scores = score_tangents(
                        t_raw, t_bias, scores, visible, tile,
                        pairs, scoring, program, TURN != _INTERIOR,
                    )  # fmt: skip
                    centred = t_scores.s - known.t_lse

                if dy.tensor is not None:
                    if SCORES_MOVE:
                        t_p = tl.where(keep, p * centred, 0.0)
                        y_result = accumulate(y_result, t_p, bs, PRECISION)
                    if tb.tensor is not None:
                        y_result = accumulate(y_result, tl.where(keep, p, 0.0), tbs, PRECISION)
                if dy_0.tensor is not None:
                    y_result_0 = accumulate(y_result_0, tl.where(keep, p, 0.0), bs, PRECISION)

                if TO_SCORES or TURN == _MEASURE:
                    t_e = _paired_products(
                        ys, tys, bs, tbs, ty.tensor is not None and b.tensor is not None,
                        y.tensor is not None and tb.tensor is not None,
                        PRECISION, BY_KEY, TURN != _INTERIOR,
                    )  # fmt: skip
                    t_e = _dropped(t_e, keep, dropout)

                if TURN == _MEASURE:
                    mass = mass * decay + tl.sum(p, 1)
                    if SCORES_MOVE:
                        e = _dropped(score_products(ys, bs, PRECISION, BY_KEY, True), keep, dropout)
                        sum_e = sum_e * decay + tl.sum(p * e, 1)
                        drift = drift * decay + tl.sum(p * centred, 1)
                        t_e += centred * e
                    sum_t_e = sum_t_e * decay + tl.sum(p * t_e, 1)
                elif TO_SCORES:
                    t_e -= known.t_delta
                    if SCORES_MOVE:
                        e = score_products(ys, bs, PRECISION, BY_KEY, TURN != _INTERIOR)
                        e = _dropped(e, keep, dropout) - known.delta
                        d_s = p * e
                        d_z = d_s
                        if SCORE_MOD:
                            d_z = program.pullback(
                                visible, scores.z, d_s, False, at, program.captured
                            )
                        d_r = through_tanh(d_z, scores, scoring)
                        if dx.tensor is not None and ta.tensor is not None:
                            x_result = accumulate(x_result, d_r, tas, PRECISION)
                        if dx_0.tensor is not None:
                            x_result_0 = accumulate(x_result_0, d_r, as_, PRECISION)
                        td_s = p * (t_e + centred * e)
                        td_z = td_s
                        if SCORE_MOD:
                            td_z = program.curvature(
                                visible, scores.z, t_scores.z, d_s, td_s,
                                TO_CAPTURED, at, program.captured,
                            )  # fmt: skip
                        td_r = capped_curvature(td_z, d_z, t_raw, scores, scoring)
                    else:
                        td_s = p * t_e
                        td_z = td_s
                        if SCORE_MOD:
                            td_z = program.pullback(
                                visible, scores.z, td_s, TO_CAPTURED, at, program.captured
                            )
                        td_r = through_tanh(td_z, scores, scoring)
                    if dx.tensor is not None:
                        x_result = accumulate(x_result, td_r, as_, PRECISION)

                if TO_BIAS and TURN != _MEASURE:
                    td_s = tl.where(visible, td_s, 0.0)
                    if TO_MASK:
                        write_mask_gradient(td_s, tile, matrix, d_bias.mask)
                    if d_bias.key_sums is not None:
                        key_sums += tl.sum(td_s, 1)
                    if d_bias.slopes is not None:
                        moment += tl.sum(td_s * scores.distance, 1)
                        total += tl.sum(td_s, 1)
                        mean_distance += tl.sum(p * scores.distance, 1)
            if d_bias.key_sums is not None:
                sums = own_rows(own, 2 * head + (TURN - _INTERIOR), OWN)
                sums_index = row_index(sums, 2 * heads, pairs.tokens.own)
                store_rows(d_bias.key_sums, key_sums, sums_index, owned)
        if TURN == _MEASURE:
            mass = tl.where(mass == 0, 1.0, mass)
            found = own.first + tl.arange(0, OWN) < tl.where(suspect, own.length, 0)
            store_rows(softmax.peak, top, own_index, found)
            store_rows(softmax.log2_total, tl.log2(mass), own_index, found)
            if deltas.delta is not None:
                mean = sum_e / mass - load_rows(deltas.dlse, own_index, owned)
                store_rows(deltas.delta, mean, own_index, found)
            if deltas.t_delta is not None:
                mean = (sum_t_e - drift * sum_e / mass) / mass
                mean -= load_rows(deltas.t_dlse, own_index, owned)
                store_rows(deltas.t_delta, mean, own_index, found)
            tl.debug_barrier()  # another thread may have stored a row
            known = _statistics(softmax, deltas, own_index, owned, BY_KEY)

    # An own token that takes no part may hold NaN, which has stayed within its row of the results.
    live = tl.zeros((OWN,), tl.int32) != 0
    for member in range(served):
        route = route_of(own, band, own.head * served + member, suspect, pairs, tiling)
        live |= takes_part(route, owned, tiling.plan)
    results = own_rows(own, own.head, OWN)
    _store_result(dx, x_result * scoring.scale, live, results, dim)
    _store_result(dx_0, x_result_0 * scoring.scale, live, results, dim)
    _store_result(dy, y_result * dropout.keep_scale, live, results, v_dim)
    _store_result(dy_0, y_result_0 * dropout.keep_scale, live, results, v_dim)
    if d_bias.slopes is not None:
        t_dlse = load_rows(deltas.t_dlse, own_index, owned)
        terms = slope_terms(moment, total, mean_distance, t_dlse)
        store_rows(d_bias.slopes, tl.where(live, terms, 0.0), own_index, owned)
