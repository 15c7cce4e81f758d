"""out and lse with their tangents, by one online softmax. tangent.py has the formulas.

The sweep knows neither the final peak nor t_lse, and ordinary input needs neither. But huge scores
have huge tangents, whose common part drowns the rest, and P tS can overflow float16 while P is
relative to an early peak. So a tile with such a row is a suspect, and takes two more launches. One
finds its peak and t_lse from edge tiles alone, as a pullback will. The other resumes from those.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import (
    BiasTangent,
    Dim,
    Dropout,
    Operand,
    Pages,
    Pairs,
    Program,
    Retry,
    Scoring,
    Tiling,
)
from .dropout import kept, own_hashes
from .geometry import band_of, locate, nth_tile, other_rows, own_rows, route_of, tile_count
from .masks import visibility
from .memory import in_pages, load_keys, load_rows, load_tile, row_index, store_rows, store_tile
from .products import accumulate, add_score_products, as_multiplied, score_products
from .scores import LN_2, online_weights, score_tangents, scores_of
from .suspects import is_beyond, lse_of


@triton.jit
def fused_tangent(
    q: Operand, k: Operand, v: Operand, tq: Operand, tk: Operand, tv: Operand, t_bias: BiasTangent,
    out: Operand, lse: tl.tensor, t_out: Operand, t_lse: tl.tensor,
    retry: Retry, only_suspects: tl.int32, SCORES_MOVE: tl.constexpr,
    pairs: Pairs, tiling: Tiling, scoring: Scoring, dropout: Dropout, pages: Pages,
    program: Program, group: tl.int32, dim: Dim, v_dim: Dim,
) -> None:  # fmt: skip
    """A launch for `only_suspects` leaves out and lse as they are."""
    OWN: tl.constexpr = tiling.OWN
    PRECISION: tl.constexpr = scoring.PRECISION
    own = locate(tl.program_id(0), tiling.tiles, tiling.heads, OWN, pairs.tokens, False)
    rows, kv_head = own_rows(own, own.head, OWN), own.head // group
    index, owned = row_index(rows, tiling.heads, pairs.tokens.own), rows.valid
    suspect = only_suspects != 0
    if suspect:  # noqa: SIM102, as Triton would evaluate both tests
        if tl.max(load_rows(retry.suspects, index, owned), 0) == 0:
            return
    route = route_of(own, band_of(own, pairs, OWN, tiling.OTHER), own.head, suspect, pairs, tiling)

    queries, t_queries = load_tile(q, rows, dim), load_tile(tq, rows, dim)
    own_hash = own_hashes(rows, tiling.heads, pairs, dropout)
    peak, centre = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    if retry.resumes != 0:
        peak, centre = load_rows(retry.peak, index, owned), load_rows(t_lse, index, owned)
    total, mean = tl.zeros((OWN,), tl.float32), tl.zeros((OWN,), tl.float32)
    rounded_mean = tl.zeros((OWN,), tl.float32)
    result = tl.zeros((OWN, v_dim.WIDTH), tl.float32)
    t_result = tl.zeros((OWN, v_dim.WIDTH), tl.float32)
    for EDGE in tl.static_range(2):
        for n in range(tile_count(route, tiling, EDGE)):
            tile = nth_tile(n, route, tiling, EDGE)
            others = in_pages(other_rows(tile, kv_head), pages, own.sequence, tile.token)
            keys = load_keys(k, others, pages, dim)
            shown = visibility(tile, pairs, program, OWN, EDGE)
            raw = score_products(queries, keys, PRECISION, False, EDGE)
            t_raw = tl.zeros((OWN, tiling.OTHER), tl.float32)
            if tq.tensor is not None:
                t_raw = add_score_products(t_raw, t_queries, keys, PRECISION, False, EDGE)
            if tk.tensor is not None:
                t_keys = load_keys(tk, others, pages, dim)
                t_raw = add_score_products(t_raw, queries, t_keys, PRECISION, False, EDGE)
            scores = scores_of(raw, shown, tile, pairs, scoring, program, True)
            peak, p, decay = online_weights(scores.s, peak, scoring.ANY_SIZE)
            total = total * decay + tl.sum(p, 1)
            keep = kept(own_hash, others.rows, tiling.heads, pairs, dropout)
            values = load_keys(v, others, pages, v_dim)
            result *= decay[:, None]
            t_result *= decay[:, None]
            if SCORES_MOVE:
                visible = shown.visible
                if program.score_mod is not None:
                    visible = scores.s != float("-inf")
                t_s = score_tangents(
                    t_raw, t_bias, scores, visible, tile, pairs, scoring, program, EDGE
                ).s
                if EDGE:
                    t_s -= centre[:, None]
                moved = p * t_s
                mean = mean * decay + tl.sum(moved, 1)
                moved = as_multiplied(moved, keys.dtype, PRECISION)
                rounded_mean = rounded_mean * decay + tl.sum(moved, 1)
                t_result = accumulate(t_result, tl.where(keep, moved, 0.0), values, PRECISION)
            p = tl.where(keep, p, 0.0)
            if tv.tensor is not None:
                t_result = accumulate(t_result, p, load_keys(tv, others, pages, v_dim), PRECISION)
            result = accumulate(result, p, values, PRECISION)

    no_key = total == 0
    total = tl.where(no_key, 1.0, total)
    factor = (dropout.keep_scale / total)[:, None]
    if SCORES_MOVE:
        t_result -= (rounded_mean / total)[:, None] * result
        mean /= total
    t_result = tl.where(no_key[:, None], 0.0, t_result * factor)
    store_tile(t_out, t_result, rows, v_dim)
    store_rows(t_lse, tl.where(no_key, 0.0, centre + mean), index, owned)
    if only_suspects == 0:
        store_tile(out, tl.where(no_key[:, None], 0.0, result * factor), rows, v_dim)
        row_lse = lse_of(peak, total, scoring)
        store_rows(lse, row_lse, index, owned)
        is_finite = tl.sum(tl.abs(t_result), 1) < float("inf")
        is_wrong = tl.where(is_finite, is_beyond(row_lse, retry.limit), 1)
        store_rows(retry.suspects, is_wrong.to(tl.float32), index, owned)
    elif retry.resumes == 0:  # weights relative to this sum to about 1
        log_total = tl.log2(total) * LN_2 if scoring.ANY_SIZE else tl.log2(total)
        raised = peak + log_total
        # Beside a huge peak the sum can round far up, and the weights would underflow in float16.
        is_too_high = raised - peak > log_total + 1
        store_rows(retry.peak, tl.where(is_too_high, peak, raised), index, owned)
