"""The per-query terms of the pullback: delta = r(G O) - l, and its tangent.

The kernel subtracts delta. Triton would make an added term the start of the product's sum, and
then wait for it to load in every iteration.
"""

from __future__ import annotations

import triton.language as tl

from .entry import kernel
from .memory import load_rows, load_tile, row_index, store_rows


@kernel
def row_deltas(
    g: tl.tensor, g_b: tl.int64, g_s: tl.int32, g_h: tl.int64,
    out: tl.tensor, out_b: tl.int64, out_s: tl.int32, out_h: tl.int64,
    tg: tl.tensor, tg_b: tl.int64, tg_s: tl.int32, tg_h: tl.int64,
    t_out: tl.tensor, t_out_b: tl.int64, t_out_s: tl.int32, t_out_h: tl.int64,
    dlse: tl.tensor, delta: tl.tensor, tiles: tl.int32, heads: tl.int32, tokens: tl.int32,
    ROWS: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """delta = r(tg out + g t_out) - dlse, without the terms that hold a None."""
    program = tl.program_id(0)
    head, first = program % heads, program // heads % tiles * ROWS
    batch = (program // heads // tiles).to(tl.int64)
    valid = first + tl.arange(0, ROWS) < tokens
    terms = tl.zeros((ROWS, V_WIDTH), tl.float32)
    if tg is not None:
        left = load_tile(tg, tg_b, tg_s, tg_h, batch, first, head, valid, V_DIM, V_WIDTH)
        right = load_tile(out, out_b, out_s, out_h, batch, first, head, valid, V_DIM, V_WIDTH)
        terms += left.to(tl.float32) * right.to(tl.float32)
    if t_out is not None:
        left = load_tile(g, g_b, g_s, g_h, batch, first, head, valid, V_DIM, V_WIDTH)
        right = load_tile(
            t_out, t_out_b, t_out_s, t_out_h, batch, first, head, valid, V_DIM, V_WIDTH
        )
        terms += left.to(tl.float32) * right.to(tl.float32)
    index = row_index(tokens, heads, batch, first, head)
    store_rows(delta, tl.sum(terms, 1) - load_rows(dlse, index, valid), index, valid)
