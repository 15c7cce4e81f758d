"""The mask of dropout_hash.py. Each token is hashed once in a pass, outside the sweeps' loops."""

from __future__ import annotations

import triton
import triton.language as tl

from ... import dropout_hash
from .entry import kernel
from .memory import load_rows, row_index, store_rows

MIX_FIRST, MIX_SECOND = map(tl.constexpr, dropout_hash.MULTIPLIERS)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 13)) * MIX_SECOND
    return x ^ (x >> 16)


@kernel
def hash_tokens(
    seeds: tl.tensor, query_hashes: tl.tensor, key_hashes: tl.tensor,
    tiles: tl.int32, heads: tl.int32, queries: tl.int32, keys: tl.int32, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the row factors (B, H, Sq) and the column factors (B, Sk)."""
    program = tl.program_id(0)
    first, head = program % tiles * TOKENS, program // tiles % heads
    batch = (program // tiles // heads).to(tl.int64)
    seed = tl.load(seeds + batch)
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    token = first + tl.arange(0, TOKENS)
    row = _mix(_mix(token.to(tl.uint32) + low) ^ _mix(head.to(tl.uint32) + high)) | 1
    column = _mix(_mix(token.to(tl.uint32) + high) ^ low) | 1
    index = row_index(queries, heads, batch, first, head)
    store_rows(query_hashes, row.to(tl.int32, bitcast=True), index, token < queries)
    is_key = token < tl.where(head == 0, keys, 0)  # all heads have the same
    store_rows(key_hashes, column.to(tl.int32, bitcast=True), batch * keys + first, is_key)


@triton.jit
def kept(
    own_hash: tl.tensor, other_hashes: tl.tensor, index: tl.tensor, valid: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Which weights of a tile survive. `index` is its first other token's in `other_hashes`."""
    if other_hashes is None:
        keep = tl.full((own_hash.shape[0], valid.shape[0]), True, tl.int1)
    else:
        own, other = own_hash.to(tl.uint32), load_rows(other_hashes, index, valid).to(tl.uint32)
        keep = (own[:, None] * other[None, :]).to(tl.int32, bitcast=True) >= threshold
    return keep
