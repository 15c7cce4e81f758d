"""out and lse, by online softmax."""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import (
    Check,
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
from .memory import in_pages, load_keys, load_rows, load_tile, row_index, store_rows, store_tile
from .mods import coordinates
from .products import accumulate, score_products
from .scores import LOG2_E, online_weights, scores_of
from .suspects import has_wrong_row, is_suspect, lse_of


@triton.jit
def forward(
    q: Operand, k: Operand, v: Operand, out: Operand, lse: tl.tensor, fault: tl.tensor,
    softmax: Softmax, check: Check, only_suspects: tl.int32,
    pairs: Pairs, tiling: Tiling, scoring: Scoring, dropout: Dropout, pages: Pages,
    program: Program, group: tl.int32, dim: Dim, v_dim: Dim,
) -> None:  # fmt: skip
    """It writes `lse`, or else the parts of `softmax`. With a witness, a launch for `only_suspects`
    judges each tile by the lse that it finds there.

    Programs that meet one of `faulty_pairs` all write 1 to `fault`."""
    OWN: tl.constexpr = tiling.OWN
    own = locate(tl.program_id(0), tiling.tiles, tiling.heads, OWN, pairs.tokens, False)
    if lse is None:
        suspect = is_suspect(softmax.suspects, own.batch, tiling.heads, own.head, group)
        if (only_suspects != 0) & (suspect == 0):
            return
    else:
        suspect = only_suspects != 0
    route = route_of(own, band_of(own, pairs, OWN, tiling.OTHER), own.head, suspect, pairs, tiling)
    rows, kv_head = own_rows(own, own.head, OWN), own.head // group
    index, owned = row_index(rows, tiling.heads, pairs.tokens.own), rows.valid
    if check.witness is not None:  # noqa: SIM102, as only this test is made while compiling
        if suspect:
            has_key = takes_part(route, owned, tiling.plan)
            if has_wrong_row(load_rows(lse, index, owned), has_key, check) == 0:
                return

    queries = load_tile(q, rows, dim)
    own_hash = own_hashes(rows, tiling.heads, pairs, dropout)
    peak = tl.full((OWN,), float("-inf"), tl.float32)
    total = tl.zeros((OWN,), tl.float32)
    result = tl.zeros((OWN, v_dim.WIDTH), tl.float32)
    has_fault = tl.zeros((OWN,), tl.int32)
    for EDGE in tl.static_range(2):
        for n in range(tile_count(route, tiling, EDGE)):
            tile = nth_tile(n, route, tiling, EDGE)
            others = in_pages(other_rows(tile, kv_head), pages, own.sequence, tile.token)
            keys = load_keys(k, others, pages, dim)
            shown = visibility(tile, pairs, program, OWN, EDGE)
            raw = score_products(queries, keys, scoring.PRECISION, False, EDGE)
            scores = scores_of(raw, shown, tile, pairs, scoring, program, True)
            if fault is not None:
                at = coordinates(tile, OWN, False)
                faulty = shown.visible & program.faulty_pairs(scores.z, at, program.captured)
                has_fault |= tl.max(faulty.to(tl.int32), 1)
            peak, p, decay = online_weights(scores.s, peak, scoring.ANY_SIZE)
            total = total * decay + tl.sum(p, 1)
            keep = kept(own_hash, others.rows, tiling.heads, pairs, dropout)
            values = load_keys(v, others, pages, v_dim)
            result *= decay[:, None]
            result = accumulate(result, tl.where(keep, p, 0.0), values, scoring.PRECISION)

    if fault is not None:
        tl.store(fault + tl.zeros((OWN,), tl.int32), has_fault, owned & (has_fault != 0))
    no_key = total == 0
    total = tl.where(no_key, 1.0, total)
    result = tl.where(no_key[:, None], 0.0, result * (dropout.keep_scale / total)[:, None])
    store_tile(out, result, rows, v_dim)
    if lse is None:
        folded = tl.where(suspect, 0.0, peak * LOG2_E if scoring.ANY_SIZE else peak)
        store_rows(softmax.peak, tl.where(suspect, peak, 0.0), index, owned)
        store_rows(softmax.log2_total, folded + tl.log2(total), index, owned)
    else:
        store_rows(lse, lse_of(peak, total, scoring), index, owned)
