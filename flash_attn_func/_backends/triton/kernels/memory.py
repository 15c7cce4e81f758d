"""Loads and stores. `batch` is 64-bit, and so is every offset."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .. import arguments
from ..arguments import Dim, Operand, Pages

VECTOR = tl.constexpr(arguments.VECTOR)


class Rows(NamedTuple):
    """The rows of one head from `token` on. Those that are not valid read as zeros."""

    batch: tl.tensor
    token: tl.tensor
    head: tl.tensor
    valid: tl.tensor


class PagedRows(NamedTuple):
    """Keys, with the block of a pool that holds each and its slot there."""

    rows: Rows
    blocks: tl.tensor
    slots: tl.tensor


@triton.jit
def _within_dim(valid: tl.tensor, dim: Dim) -> tl.tensor:
    inside = valid[:, None]
    if dim.SIZE < dim.WIDTH:
        inside = inside & (tl.arange(0, dim.WIDTH) < dim.SIZE)[None, :]
    return inside


@triton.jit
def _pointers(x: Operand, rows: Rows, dim: Dim) -> tl.tensor:
    corner = rows.batch * x.batch_stride + rows.head.to(tl.int64) * x.head_stride
    start = x.tensor + corner * VECTOR
    steps = (rows.token + tl.arange(0, rows.valid.shape[0])).to(tl.int64) * x.token_stride * VECTOR
    return start + tl.arange(0, dim.WIDTH)[None, :] + steps[:, None]


@triton.jit
def load_tile(x: Operand, rows: Rows, dim: Dim) -> tl.tensor:
    if x.tensor is None:
        tile = tl.zeros((rows.valid.shape[0], dim.WIDTH), tl.float32)
    else:
        tile = tl.load(_pointers(x, rows, dim), _within_dim(rows.valid, dim), 0.0)
    return tile


@triton.jit
def store_tile(x: Operand, tile: tl.tensor, rows: Rows, dim: Dim) -> None:
    pointers = _pointers(x, rows, dim)
    tl.store(pointers, tile.to(x.tensor.dtype.element_ty), _within_dim(rows.valid, dim))


@triton.jit
def in_pages(rows: Rows, pages: Pages, sequence: tl.tensor, token: tl.tensor) -> PagedRows:
    """`token` is the first row's place in its sequence."""
    if pages.table is None:
        blocks, slots = rows.valid, rows.valid
    else:
        keys = token + tl.arange(0, rows.valid.shape[0])
        entries = pages.table + sequence * pages.per_sequence + keys // pages.size
        blocks = tl.load(entries, rows.valid, 0).to(tl.int64)
        slots = (keys % pages.size).to(tl.int64)
    return PagedRows(rows, blocks, slots)


@triton.jit
def load_keys(x: Operand, keys: PagedRows, pages: Pages, dim: Dim) -> tl.tensor:
    """As `load_tile`. A pool has blocks in place of batch rows, and slots in place of tokens."""
    if pages.table is None:
        tile = load_tile(x, keys.rows, dim)
    else:
        steps = keys.blocks * x.batch_stride + keys.slots * x.token_stride
        steps += keys.rows.head.to(tl.int64) * x.head_stride
        pointers = x.tensor + tl.arange(0, dim.WIDTH)[None, :] + (steps * VECTOR)[:, None]
        tile = tl.load(pointers, _within_dim(keys.rows.valid, dim), 0.0)
    return tile


@triton.jit
def row_index(rows: Rows, heads: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Where the first row lies in a contiguous (batch, heads, tokens) tensor, such as lse."""
    return (rows.batch * heads + rows.head) * tokens + rows.token


@triton.jit
def load_rows(tensor: tl.tensor, index: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """One number for each token from `index` on, with zeros where not valid."""
    if tensor is None:
        values = tl.zeros((valid.shape[0],), tl.float32)
    else:
        values = tl.load(tensor + index + tl.arange(0, valid.shape[0]), valid, 0)
    return values


@triton.jit
def store_rows(tensor: tl.tensor, values: tl.tensor, index: tl.tensor, valid: tl.tensor) -> None:
    tl.store(tensor + index + tl.arange(0, valid.shape[0]), values, valid)
