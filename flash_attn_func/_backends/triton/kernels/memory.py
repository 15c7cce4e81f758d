"""Loads and stores. `batch` is 64-bit, and so is every offset."""

from __future__ import annotations

import triton
import triton.language as tl

from .. import operands

VECTOR = tl.constexpr(operands.VECTOR)


@triton.jit
def within_dim(valid: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    inside = valid[:, None]
    if DIM < WIDTH:
        inside = inside & (tl.arange(0, WIDTH) < DIM)[None, :]
    return inside


@triton.jit
def _pointers(
    tensor: tl.tensor, batch_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    batch: tl.tensor, token: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    start = tensor + (batch * batch_stride + head.to(tl.int64) * head_stride) * VECTOR
    rows = (token + tl.arange(0, ROWS)).to(tl.int64) * token_stride * VECTOR
    return start + tl.arange(0, WIDTH)[None, :] + rows[:, None]


@triton.jit
def load_tile(
    tensor: tl.tensor, batch_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    batch: tl.tensor, token: tl.tensor, head: tl.tensor, valid: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rows of one head from `token` on: (len(valid), WIDTH), with zeros where not valid."""
    if tensor is None:
        tile = tl.zeros((valid.shape[0], WIDTH), tl.float32)
    else:
        pointers = _pointers(
            tensor, batch_stride, token_stride, head_stride,
            batch, token, head, valid.shape[0], WIDTH,
        )  # fmt: skip
        tile = tl.load(pointers, within_dim(valid, DIM, WIDTH), 0.0)
    return tile


@triton.jit
def store_tile(
    tensor: tl.tensor, batch_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    batch: tl.tensor, token: tl.tensor, head: tl.tensor, valid: tl.tensor,
    tile: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """The reverse of `load_tile`."""
    pointers = _pointers(
        tensor, batch_stride, token_stride, head_stride,
        batch, token, head, tile.shape[0], tile.shape[1],
    )  # fmt: skip
    tl.store(pointers, tile.to(tensor.dtype.element_ty), within_dim(valid, DIM, tile.shape[1]))


@triton.jit
def row_index(
    tokens: tl.tensor, heads: tl.tensor, batch: tl.tensor, token: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """Where a token lies in a contiguous (batch, heads, tokens) tensor, such as lse."""
    return (batch * heads + head) * tokens + token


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
