"""Writes the gradients of the mask and the slopes. ../bias_gradients.py arranges their memory."""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import MaskRound
from .geometry import Tile
from .memory import VECTOR, load_rows


@triton.jit
def place_in_round(tiles: tl.tensor, turn: MaskRound) -> tuple[tl.tensor, ...]:
    """This program's number in the whole sweep, and its matrix of the gradient.

    The sweep's (batch, head) matrices form runs, one for each batch row of the mask. A launch takes
    `size` matrices from `first` on in every run, or as many as are left.
    """
    launched, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    taken = tl.minimum(turn.size, turn.run - turn.first)
    mask_row, within = launched // taken, launched % taken
    number = (mask_row * turn.run + turn.first + within) * tiles + tile
    return number, mask_row * turn.size + within


@triton.jit
def write_mask_gradient(d_s: tl.tensor, tile: Tile, matrix: tl.tensor, turn: MaskRound) -> None:
    """The gradient has (queries, keys) matrices whose rows are padded to whole vectors."""
    queries, width = tile.own.length, tl.cdiv(tile.own.other_length, VECTOR) * VECTOR
    i = (tile.own.first + tl.arange(0, d_s.shape[0]))[:, None]
    j = (tile.token + tl.arange(0, d_s.shape[1]))[None, :]
    pointers = turn.gradient + (matrix.to(tl.int64) * queries + i) * width + j
    inside = (i < queries) & (j < width)
    if turn.ADDS:
        d_s += tl.load(pointers, inside, 0.0)
    tl.store(pointers, d_s.to(turn.gradient.dtype.element_ty), inside)


@triton.jit
def slope_terms(
    moment: tl.tensor, total: tl.tensor, mean_distance: tl.tensor, dlse: tl.tensor
) -> tl.tensor:
    """Each query's share of its slope's gradient, from r(dS distance), r(dS) and r(P distance).

    r(dS) should be the lse's cotangent. It differs by delta's rounding, which dS holds in
    proportion to P and which long distances would magnify, so that part is taken out.
    """
    return (total - dlse) * mean_distance - moment


@triton.jit
def sum_sequences(
    terms: tl.tensor,
    offsets: tl.tensor,
    sums: tl.tensor,
    sequences: tl.int32,
    heads: tl.int32,
    tokens: tl.int32,
    TOKENS: tl.constexpr,
) -> None:
    """From (B, H, tokens) to (B, sequences, H), for packed input."""
    program = tl.program_id(0)
    head, sequence = program % heads, program // heads % sequences
    batch = (program // heads // sequences).to(tl.int64)
    bounds = offsets + batch * (sequences + 1) + sequence
    end = tl.load(bounds + 1)
    total = tl.zeros((TOKENS,), tl.float32)
    for first in range(tl.load(bounds), end, TOKENS):
        index = (batch * heads + head) * tokens + first
        total += load_rows(terms, index, first + tl.arange(0, TOKENS) < end)
    tl.store(sums + program, tl.sum(total, 0))
