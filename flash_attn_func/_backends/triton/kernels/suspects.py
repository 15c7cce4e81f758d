"""Finds the heads whose saved lse cannot be trusted to rebuild their weights: the suspects.

Such a head is computed again, with its lse in two parts, and takes every tile as an edge tile. Only
that loop pays for rounding each score alike in every kernel, which huge scores need.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .entry import kernel
from .memory import load_rows, load_tile, store_rows
from .scores import LOG2_E

# An lse of TF32 scores has these bits clear, which tells a later pass how it was computed.
LAST_BITS = tl.constexpr(3)
_MANTISSA = tl.constexpr(2**23 - 1)


@triton.jit
def marked_as_coarse(lse: tl.tensor) -> tl.tensor:
    bits = lse.to(tl.int32, bitcast=True)
    return (bits - (bits & LAST_BITS)).to(tl.float32, bitcast=True)


@kernel
def find_suspects(
    lse: tl.tensor, witness: tl.tensor, suspects: tl.tensor, peak: tl.tensor, log2_total: tl.tensor,
    tokens: tl.int32, limit: tl.tensor, heeds_mark: tl.int32, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes 1 or 0 for each head, and the parts of a trusted lse. A `witness` that is not finite
    makes every head a suspect."""
    head = tl.program_id(0)
    beyond, bits = tl.zeros((TOKENS,), tl.int32), tl.zeros((TOKENS,), tl.int32)
    for first in range(0, tokens, TOKENS):
        index, valid = head.to(tl.int64) * tokens + first, first + tl.arange(0, TOKENS) < tokens
        values = load_rows(lse, index, valid)
        beyond |= tl.where((tl.abs(values) <= limit) | (values == float("-inf")), 0, 1)
        bits |= values.to(tl.int32, bitcast=True) & tl.where(heeds_mark != 0, LAST_BITS, _MANTISSA)
        if peak is not None:
            store_rows(peak, tl.zeros((TOKENS,), tl.float32), index, valid)
            store_rows(log2_total, values * LOG2_E, index, valid)
    # A vendor's -inf can also stand for a row whose weights all underflowed.
    is_trusted = (tl.max(beyond, 0) == 0) & (tl.max(bits, 0) != 0)
    if witness is not None:
        is_trusted &= tl.abs(tl.load(witness)) < float("inf")
    tl.store(suspects + head, tl.where(is_trusted, 0.0, 1.0))


@triton.jit
def is_suspect(
    suspects: tl.tensor, has_suspects: tl.tensor,
    batch: tl.tensor, heads: tl.tensor, head: tl.tensor, group: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Query heads that share a kv head add to one gradient, so one suspect makes them all so."""
    start = suspects + batch * heads + head // group * group
    found = tl.full((), 0, tl.float32)
    for member in range(group * has_suspects):  # after a reduction, ptxas would see divergence
        found += tl.load(start + member)
    return found != 0


@triton.jit
def load_outputs(
    out: tl.tensor, out_b: tl.tensor, out_s: tl.tensor, out_h: tl.tensor,
    redone: tl.tensor, redone_b: tl.tensor, redone_s: tl.tensor, redone_h: tl.tensor,
    suspect: tl.tensor, batch: tl.tensor, token: tl.tensor, head: tl.tensor, valid: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of the out that belongs to the head's weights, in float32."""
    if suspect:
        tile = load_tile(
            redone, redone_b, redone_s, redone_h, batch, token, head, valid, DIM, WIDTH
        )
    else:
        tile = load_tile(out, out_b, out_s, out_h, batch, token, head, valid, DIM, WIDTH)
    return tile.to(tl.float32)
