"""The two ways in which flash-attn keeps q, k and v in one tensor."""

from __future__ import annotations

from torch import Tensor

from ..._interface.arguments import DENSE_AXES
from ..._interface.scalars import as_size
from ..._interface.tensors import unpack


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """qkv is (batch, seqlen, 3, heads, dim) or (batch, seqlen, q, k and v heads, dim)."""
    if not (isinstance(qkv, Tensor) and qkv.dim() == 4):
        return unpack("qkv", qkv, DENSE_AXES)
    heads = as_size("num_heads_q", num_heads_q)
    kv_heads = (qkv.shape[2] - heads) // 2
    if heads + 2 * kv_heads != qkv.shape[2] or heads <= 0 or kv_heads <= 0:
        raise ValueError(
            f"num_heads_q must leave k and v equal shares of {qkv.shape[2]} heads, got {heads}"
        )
    return qkv.split([heads, kv_heads, kv_heads], 2)
