"""The per-query terms of the pullback: delta = r(G O) - l, and its tangent.

The kernel subtracts delta. Triton would make an added term the start of the product's sum, and
then wait for it to load in every iteration.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import Dim, Operand, Search
from .memory import Rows, load_rows, load_tile, row_index, store_rows
from .suspects import search_head


@triton.jit
def _products(left: Operand, right: Operand, rows: Rows, dim: Dim) -> tl.tensor:
    return load_tile(left, rows, dim).to(tl.float32) * load_tile(right, rows, dim).to(tl.float32)


@triton.jit
def row_deltas(
    g: Operand,
    out: Operand,
    tg: Operand,
    t_out: Operand,
    dlse: tl.tensor,
    delta: tl.tensor,
    search: Search,
    tiles: tl.int32,
    heads: tl.int32,
    tokens: tl.int32,
    v_dim: Dim,
    ROWS: tl.constexpr,
) -> None:
    """delta = r(tg out + g t_out) - dlse, without the terms that hold a None.

    Given a `search`, each head's first program makes that too, which saves a launch."""
    program = tl.program_id(0)
    head, first = program % heads, program // heads % tiles * ROWS
    batch = (program // heads // tiles).to(tl.int64)
    rows = Rows(batch, first, head, first + tl.arange(0, ROWS) < tokens)
    terms = tl.zeros((ROWS, v_dim.WIDTH), tl.float32)
    if tg.tensor is not None:
        terms += _products(tg, out, rows, v_dim)
    if t_out.tensor is not None:
        terms += _products(g, t_out, rows, v_dim)
    index = row_index(rows, heads, tokens)
    store_rows(delta, tl.sum(terms, 1) - load_rows(dlse, index, rows.valid), index, rows.valid)
    if search.lse is not None:  # noqa: SIM102, as only this test is made while compiling
        if first == 0:
            search_head(search, batch * heads + head, tl.num_programs(0) // tiles, tokens)
