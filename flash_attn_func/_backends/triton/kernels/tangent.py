"""The tangents of out and lse, in the notation of tiled/kernels.py:

t_lse = r(P tS)     tO = (P tS M) V + (P M) tV - t_lse O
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
    Scoring,
    Softmax,
    Tiling,
)
from .dropout import kept, own_hashes
from .geometry import band_of, locate, nth_tile, other_rows, own_rows, route_of, tile_count
from .masks import visibility
from .memory import in_pages, load_keys, load_rows, load_tile, row_index, store_rows, store_tile
from .products import accumulate, add_score_products, as_multiplied, score_products
from .scores import score_tangents, scores_of, weights
from .suspects import is_suspect


@triton.jit
def tangent(
    q: Operand, k: Operand, v: Operand, tq: Operand, tk: Operand, tv: Operand, t_bias: BiasTangent,
    out: Operand, redone: Operand, t_out: Operand, t_lse: tl.tensor,
    softmax: Softmax, only_suspects: tl.int32,
    pairs: Pairs, tiling: Tiling, scoring: Scoring, dropout: Dropout, pages: Pages,
    program: Program, group: tl.int32, dim: Dim, v_dim: Dim,
) -> None:  # fmt: skip
    """`out` is absent when the scores stand still. A suspect's is in `redone`.

    A launch for `only_suspects` follows one for all, and takes that one's t_lse out of tS. Huge
    scores have huge tangents, whose common part would otherwise drown the rest.
    """
    OWN: tl.constexpr = tiling.OWN
    PRECISION: tl.constexpr = scoring.PRECISION
    own = locate(tl.program_id(0), tiling.tiles, tiling.heads, OWN, pairs.tokens, False)
    suspect = is_suspect(softmax.suspects, own.batch, tiling.heads, own.head, group)
    if (only_suspects != 0) & (suspect == 0):
        return
    route = route_of(own, band_of(own, pairs, OWN, tiling.OTHER), own.head, suspect, pairs, tiling)
    rows, kv_head = own_rows(own, own.head, OWN), own.head // group
    index, owned = row_index(rows, tiling.heads, pairs.tokens.own), rows.valid

    queries, t_queries = load_tile(q, rows, dim), load_tile(tq, rows, dim)
    peak = load_rows(softmax.peak, index, owned)
    log2_total = load_rows(softmax.log2_total, index, owned)
    own_hash = own_hashes(rows, tiling.heads, pairs, dropout)
    centre = tl.zeros((OWN,), tl.float32)
    if only_suspects != 0:
        centre = load_rows(t_lse, index, owned)
    mean = tl.zeros((OWN,), tl.float32)
    # The sum of P tS as the product with V rounds it, so that what tS has in common cancels.
    rounded_mean = tl.zeros((OWN,), tl.float32)
    result = tl.zeros((OWN, v_dim.WIDTH), tl.float32)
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
            scores = scores_of(raw, shown, tile, pairs, scoring, program, EDGE)
            p = weights(scores.s, peak[:, None], log2_total[:, None], scoring.ANY_SIZE, EDGE)
            keep = kept(own_hash, others.rows, tiling.heads, pairs, dropout)
            if out.tensor is not None:
                visible = shown.visible
                if program.score_mod is not None:
                    visible = scores.s != float("-inf")
                t_s = score_tangents(
                    t_raw, t_bias, scores, visible, tile, pairs, scoring, program, EDGE
                ).s
                if EDGE:
                    t_s -= centre[:, None]
                moved = p * t_s
                mean += tl.sum(moved, 1)
                moved = as_multiplied(moved, keys.dtype, PRECISION)
                rounded_mean += tl.sum(moved, 1)
                values = load_keys(v, others, pages, v_dim)
                result = accumulate(result, tl.where(keep, moved, 0.0), values, PRECISION)
            if tv.tensor is not None:
                t_values = load_keys(tv, others, pages, v_dim)
                result = accumulate(result, tl.where(keep, p, 0.0), t_values, PRECISION)

    result *= dropout.keep_scale
    if out.tensor is not None:
        outputs = load_tile(redone, rows, v_dim) if suspect else load_tile(out, rows, v_dim)
        result -= rounded_mean[:, None] * outputs.to(tl.float32)
    no_key = peak + log2_total == float("-inf")  # such a row is NaN by now
    store_tile(t_out, tl.where(no_key[:, None], 0.0, result), rows, v_dim)
    store_rows(t_lse, tl.where(no_key, 0.0, centre + mean), index, owned)
