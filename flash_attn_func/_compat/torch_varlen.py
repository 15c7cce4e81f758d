"""torch's `varlen_attn` and `varlen_attn_out`, with the parameters of every release since 2.10."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._interface.arguments import PACKED_AXES, PAGED_AXES
from .._interface.scalars import as_bool, describe
from .._interface.scale import as_scale
from .._interface.tensors import check_rank
from .flash_attn import hopper


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    return_aux: Any = None,
    *,
    scale: float | Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    check_rank("query", query, PACKED_AXES)
    check_rank("key", key, PACKED_AXES if block_table is None else PAGED_AXES)
    if not as_bool("enable_gqa", enable_gqa) and query.shape[-2] != key.shape[-2]:
        raise ValueError(
            f"query and key must have the same heads unless enable_gqa=True, got {query.shape[-2]} "
            f"and {key.shape[-2]}"
        )
    if block_table is not None and seqused_k is None:
        raise ValueError("block_table needs seqused_k to say how long each sequence is, got None")
    if block_table is None and cu_seq_k is None:
        raise ValueError("cu_seq_k is needed unless there is a block_table, got None")
    if scale is not None and not isinstance(scale, Tensor):
        scale = as_scale("scale", scale, query.dtype)
    return hopper.attend_varlen(
        query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, hopper.Extras(),
        seqused_k=seqused_k, page_table=block_table, softmax_scale=scale,
        causal=as_bool("is_causal", is_causal), window_size=window_size,
        return_lse=return_aux is not None and return_aux.lse,
    )  # fmt: skip


def varlen_attn_out(out: Tensor, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    shape = (*query.shape[:-1], value.shape[-1])
    if not isinstance(out, Tensor) or (out.shape, out.dtype) != (shape, query.dtype):
        raise ValueError(
            f"out must be a {query.dtype} tensor of shape {shape}, got {describe(out)}"
        )
    results = varlen_attn(query, key, value, **options)
    if isinstance(results, Tensor):
        return out.copy_(results)
    return out.copy_(results[0]), results[1]
