"""The mask of dropout_hash.py. Each token is hashed once in a pass, outside the sweeps' loops."""

from __future__ import annotations

import triton
import triton.language as tl

from ... import dropout_hash
from ..arguments import Dropout, Pairs
from .memory import Rows, load_rows, row_index, store_rows

MIX_FIRST, MIX_SECOND = map(tl.constexpr, dropout_hash.MULTIPLIERS)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 13)) * MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def hash_tokens(
    seeds: tl.tensor,
    dropout: Dropout,
    tiles: tl.int32,
    heads: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    TOKENS: tl.constexpr,
) -> None:
    """Writes the row factors (B, H, Sq) and the column factors (B, Sk)."""
    program = tl.program_id(0)
    first, head = program % tiles * TOKENS, program // tiles % heads
    batch = (program // tiles // heads).to(tl.int64)
    seed = tl.load(seeds + batch)
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    token = first + tl.arange(0, TOKENS)
    row = _mix(_mix(token.to(tl.uint32) + low) ^ _mix(head.to(tl.uint32) + high)) | 1
    column = _mix(_mix(token.to(tl.uint32) + high) ^ low) | 1
    rows = Rows(batch, first, head, token < queries)
    index = row_index(rows, heads, queries)
    store_rows(dropout.query_hashes, row.to(tl.int32, bitcast=True), index, rows.valid)
    is_key = token < tl.where(head == 0, keys, 0)  # all heads have the same
    store_rows(dropout.key_hashes, column.to(tl.int32, bitcast=True), batch * keys + first, is_key)


@triton.jit
def _hashes(
    rows: Rows, heads: tl.tensor, tokens: tl.tensor, dropout: Dropout, OF_KEYS: tl.constexpr
) -> tl.tensor:
    if OF_KEYS:
        hashes = load_rows(dropout.key_hashes, rows.batch * tokens + rows.token, rows.valid)
    else:
        hashes = load_rows(dropout.query_hashes, row_index(rows, heads, tokens), rows.valid)
    return hashes


@triton.jit
def own_hashes(own: Rows, heads: tl.tensor, pairs: Pairs, dropout: Dropout) -> tl.tensor:
    """`heads` counts those of the queries."""
    return _hashes(own, heads, pairs.tokens.own, dropout, pairs.BY_KEY)


@triton.jit
def kept(
    own_hash: tl.tensor, other: Rows, heads: tl.tensor, pairs: Pairs, dropout: Dropout
) -> tl.tensor:
    """Which weights of a tile survive."""
    if dropout.key_hashes is None:
        keep = tl.full((own_hash.shape[0], other.valid.shape[0]), True, tl.int1)
    else:
        other_hash = _hashes(other, heads, pairs.tokens.other, dropout, not pairs.BY_KEY)
        mixed = own_hash.to(tl.uint32)[:, None] * other_hash.to(tl.uint32)[None, :]
        keep = mixed.to(tl.int32, bitcast=True) >= dropout.threshold
    return keep
