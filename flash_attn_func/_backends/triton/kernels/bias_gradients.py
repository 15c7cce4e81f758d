"""Writes the gradients of the mask and the slopes. ../bias_gradients.py arranges their memory."""

from __future__ import annotations

import triton
import triton.language as tl

from .entry import kernel
from .memory import VECTOR, load_rows, row_index


@triton.jit
def place_in_round(
    tiles: tl.tensor, run: tl.tensor, round_first: tl.tensor, round_size: tl.tensor
) -> tuple[tl.tensor, ...]:
    """This program's number in the whole sweep, and its matrix of `d_mask`.

    The sweep's (batch, head) matrices form runs, one for each batch row of the mask. A launch takes
    `round_size` matrices from `round_first` on in every run, or as many as are left.
    """
    launched, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    taken = tl.minimum(round_size, run - round_first)
    mask_row, within = launched // taken, launched % taken
    return (mask_row * run + round_first + within) * tiles + tile, mask_row * round_size + within


@triton.jit
def write_mask_gradient(
    d_mask: tl.tensor, matrix: tl.tensor, d_s: tl.tensor, first: tl.tensor, token: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """`d_mask` holds (queries, keys) matrices whose rows are padded to whole vectors."""
    width = tl.cdiv(keys, VECTOR) * VECTOR
    i = (first + tl.arange(0, d_s.shape[0]))[:, None]
    j = (token + tl.arange(0, d_s.shape[1]))[None, :]
    pointers = d_mask + (matrix.to(tl.int64) * queries + i) * width + j
    inside = (i < queries) & (j < width)
    if ADD:
        d_s += tl.load(pointers, inside, 0.0)
    tl.store(pointers, d_s.to(d_mask.dtype.element_ty), inside)


@triton.jit
def slope_terms(
    moment: tl.tensor, total: tl.tensor, mean_distance: tl.tensor, dlse: tl.tensor
) -> tl.tensor:
    """Each query's share of its slope's gradient, from r(dS distance), r(dS) and r(P distance).

    r(dS) should be the lse's cotangent. It differs by delta's rounding, which dS holds in
    proportion to P and which long distances would magnify, so that part is taken out.
    """
    return (total - dlse) * mean_distance - moment


@kernel
def sum_sequences(
    terms: tl.tensor, own_offsets: tl.tensor, sums: tl.tensor,
    sequences: tl.int32, heads: tl.int32, tokens: tl.int32, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """From (B, H, tokens) to (B, sequences, H), for packed input."""
    program = tl.program_id(0)
    head, sequence = program % heads, program // heads % sequences
    batch = (program // heads // sequences).to(tl.int64)
    bounds = own_offsets + batch * (sequences + 1) + sequence
    end = tl.load(bounds + 1)
    total = tl.zeros((TOKENS,), tl.float32)
    for first in range(tl.load(bounds), end, TOKENS):
        index = row_index(tokens, heads, batch, first, head)
        total += load_rows(terms, index, first + tl.arange(0, TOKENS) < end)
    tl.store(sums + program, tl.sum(total, 0))
