"""Finds the heads whose saved lse cannot be trusted to rebuild their weights: the suspects.

Such a head is computed again, with its lse in two parts, and takes every tile as an edge tile. Only
that loop pays for rounding each score alike in every kernel, which huge scores need.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import Check, Scoring, Search
from .memory import load_rows, store_rows
from .scores import LN_2, LOG2_E

# An lse of TF32 scores has these bits clear, which tells a later pass how it was computed.
LAST_BITS = tl.constexpr(3)
_TOKENS = tl.constexpr(2048)  # searched at a time


@triton.jit
def lse_of(peak: tl.tensor, total: tl.tensor, scoring: Scoring) -> tl.tensor:
    """From the parts of an online softmax, and marked if its scores are coarse."""
    lse = (peak if scoring.ANY_SIZE else peak * LN_2) + tl.log2(total) * LN_2
    if scoring.PRECISION == "tf32":
        bits = lse.to(tl.int32, bitcast=True)
        lse = (bits - (bits & LAST_BITS)).to(tl.float32, bitcast=True)
    return lse


@triton.jit
def is_beyond(lse: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """NaN is too, but not the -inf of a row without a key."""
    return tl.where((tl.abs(lse) <= limit) | (lse == float("-inf")), 0, 1)


@triton.jit
def _is_astray(check: Check) -> tl.tensor:
    return (check.has_witness != 0) & ((tl.abs(tl.load(check.witness)) < float("inf")) == 0)


@triton.jit
def has_wrong_row(lse: tl.tensor, has_key: tl.tensor, check: Check) -> tl.tensor:
    """For a tile of a vendor's forward pass, where a row whose weights all underflowed looks like
    one without a key."""
    wrong = is_beyond(lse, check.limit) | tl.where(has_key & (lse == float("-inf")), 1, 0)
    return (tl.max(wrong, 0) != 0) | _is_astray(check)


@triton.jit
def search_head(search: Search, head: tl.tensor, heads: tl.tensor, tokens: tl.tensor) -> None:
    """Writes 1 or 0 for one of all batch rows' heads, and the parts of its lse."""
    beyond = tl.zeros((_TOKENS,), tl.int32)
    # A forward pass marks every head or none, and a few queries may look marked by chance.
    of_any_head = tl.arange(0, _TOKENS) < heads.to(tl.int64) * tokens
    bits = load_rows(search.lse, 0, of_any_head).to(tl.int32, bitcast=True)
    for first in range(0, tokens, _TOKENS):
        index, valid = head.to(tl.int64) * tokens + first, first + tl.arange(0, _TOKENS) < tokens
        values = load_rows(search.lse, index, valid)
        beyond |= is_beyond(values, search.check.limit)
        bits |= values.to(tl.int32, bitcast=True)
        store_rows(search.found.peak, tl.zeros((_TOKENS,), tl.float32), index, valid)
        store_rows(search.found.log2_total, values * LOG2_E, index, valid)
    is_coarse = (search.heeds_mark != 0) & (tl.max(bits & LAST_BITS, 0) == 0)
    suspect = (tl.max(beyond, 0) != 0) | is_coarse | _is_astray(search.check)
    tl.store(search.found.suspects + head, tl.where(suspect, 1.0, 0.0))


@triton.jit
def find_suspects(search: Search, tokens: tl.int32) -> None:
    search_head(search, tl.program_id(0), tl.num_programs(0), tokens)


@triton.jit
def is_suspect(
    suspects: tl.tensor, batch: tl.tensor, heads: tl.tensor, head: tl.tensor, group: tl.tensor
) -> tl.tensor:
    """Query heads that share a kv head add to one gradient, so one suspect makes them all so."""
    start = suspects + batch * heads + head // group * group
    found = tl.full((), 0, tl.float32)
    for member in range(group):  # after a reduction, ptxas would see divergence
        found += tl.load(start + member)
    return found != 0
