"""Reads keys and values, which lie in pools of pages if there is a `block_table`."""

from __future__ import annotations

import triton
import triton.language as tl

from .memory import VECTOR, load_tile, within_dim


@triton.jit
def page_places(
    block_table: tl.tensor, pages: tl.tensor, page_size: tl.tensor,
    sequence: tl.tensor, token: tl.tensor, valid: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The block of each of a sequence's keys from `token` on, and its slot there."""
    if block_table is None:
        blocks, slots = valid, valid
    else:
        keys = token + tl.arange(0, valid.shape[0])
        blocks = tl.load(block_table + sequence * pages + keys // page_size, valid, 0).to(tl.int64)
        slots = (keys % page_size).to(tl.int64)
    return blocks, slots


@triton.jit
def load_keys(
    tensor: tl.tensor, batch_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    batch: tl.tensor, token: tl.tensor, head: tl.tensor, valid: tl.tensor,
    block_table: tl.tensor, blocks: tl.tensor, slots: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `load_tile`. A pool has blocks in place of batch rows, and slots in place of tokens."""
    if block_table is None:
        tile = load_tile(
            tensor, batch_stride, token_stride, head_stride, batch, token, head, valid, DIM, WIDTH
        )
    else:
        rows = blocks * batch_stride + slots * token_stride + head.to(tl.int64) * head_stride
        pointers = tensor + tl.arange(0, WIDTH)[None, :] + (rows * VECTOR)[:, None]
        tile = tl.load(pointers, within_dim(valid, DIM, WIDTH), 0.0)
    return tile
