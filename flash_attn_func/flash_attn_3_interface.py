"""FlashAttention-3's `flash_attn_interface`, in its own argument order, on any device.

These only tune its kernels, and have no effect: `num_splits`, `pack_gqa`, `sm_margin` and
`scheduler_metadata`. `qv`, `attention_chunk`, `seqused_q` and `seqused_k` are computed, with every
derivative. FlashAttention-3's own `_flash_attn_*` functions are not provided.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._api.merge import merge_attention
from ._compat.flash_attn import hopper
from ._compat.flash_attn.fused_qkv import split_qkv
from ._compat.flash_attn.kvcache.arguments import HopperArguments, checked_step
from ._interface.arguments import DENSE_AXES
from ._interface.scalars import as_bool, describe
from ._interface.tensors import check_rank

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """The package's `flash_attn_func`, with every derivative. These arguments differ from it:

    Args:
        qv: (batch, seqlen_q, heads, headdim_v). qv . v joins each score, and the scale defaults to
            1 / sqrt(headdim + headdim_v).
        q_descale: (batch, kv_heads) factors for a q in float8_e4m3fn. Such input is computed in
            bfloat16, and factors for another dtype are refused. `k_descale` and `v_descale` are
            alike.
        attention_chunk: A query sees only the keys in its own chunk of this many positions.
        return_attn_probs: Return (out, lse). lse is differentiable, and -inf for a row with no key.

    Example:
        >>> q = k = v = torch.randn(2, 16, 4, 8)
        >>> out = flash_attn_func(q, k, v, None, True, attention_chunk=4)
    """
    return hopper.attend_dense(
        q, k, v, hopper.Extras(qv, q_descale, k_descale, v_descale, attention_chunk),
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        deterministic=deterministic, return_lse=as_bool("return_attn_probs", return_attn_probs),
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with q, k and v in one tensor.

    qkv is (batch, seqlen, 3, heads, headdim), or (batch, seqlen, num_heads_q + 2 * kv_heads,
    headdim).

    Example:
        >>> out = flash_attn_qkvpacked_func(torch.randn(2, 16, 4 + 2 * 1, 8), num_heads_q=4)
    """
    q, k, v = split_qkv(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` over sequences laid end to end.

    Args:
        cu_seqlens_q: None if q is a padded batch of four axes. `cu_seqlens_k` is alike.
        seqused_q: (batch,), how many of each sequence's first tokens are in use. The rest give
            zeros. `seqused_k` is alike.

    Example:
        >>> x, cu = torch.randn(9, 4, 8), torch.tensor([0, 4, 9])
        >>> out = flash_attn_varlen_func(x, x, x, cu, cu, 5, 5, seqused_k=torch.tensor([2, 5]))
    """
    return hopper.attend_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        hopper.Extras(qv, q_descale, k_descale, v_descale, attention_chunk),
        seqused_q=seqused_q, seqused_k=seqused_k,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        deterministic=deterministic, return_lse=as_bool("return_attn_probs", return_attn_probs),
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    """The package's `flash_attn_with_kvcache`, whose `block_table` is `page_table` here.

    The cache is read in place where the back end can. With fp8 or `qv` it is first copied once:
    either the pages of the batch's sequences or all pages, whichever are fewer.

    Args:
        cache_batch_idx: (batch,), each sequence's row of the cache, or of `page_table`.
        cu_seqlens_q: (batch + 1,) offsets, for a q of shape (total, heads, headdim). It needs
            `max_seqlen_q`.
        cu_seqlens_k_new: Likewise for k and v. The last offset must be their number of tokens.
        rotary_seqlens: (batch,), the rotary position of each sequence's first new key and first
            query. It defaults to `cache_seqlens`.
        sinks: (heads,) logits that join each softmax denominator. FlashAttention-3 lacks it.

    Returns:
        out, or with `return_softmax_lse` (out, lse, empty, empty). lse is -inf for a row with no
        key and no sink.

    Example:
        >>> q, k, v = torch.randn(3, 2, 1, 4, 8)
        >>> k_cache, v_cache = torch.zeros(2, 2, 32, 4, 8)
        >>> out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=5)
    """
    return_softmax_lse = as_bool("return_softmax_lse", return_softmax_lse)
    extras = hopper.Extras(qv, q_descale, k_descale, v_descale, attention_chunk)
    step = checked_step(
        q, k_cache, v_cache, k, v,
        cos=rotary_cos, sin=rotary_sin, interleaved=rotary_interleaved,
        cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        block_table=page_table, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, softcap=softcap, slopes=None, sinks=sinks,
        hopper=HopperArguments(
            cu_seqlens_q, max_seqlen_q, cu_seqlens_k_new, rotary_seqlens, extras.chunk
        ),
    )  # fmt: skip
    out, lse = hopper.attend_cache(step, extras)
    if cu_seqlens_q is not None:
        out, lse = out[0], lse[0]
    if not return_softmax_lse:
        return out
    return out, lse.contiguous(), lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`merge_attention`, with the lse's tokens before its heads.

    Args:
        out_partial: (parts, batch, seqlen, heads, headdim).
        lse_partial: (parts, batch, seqlen, heads).
        out: A tensor to overwrite with the result.
        out_dtype: Defaults to that of `out_partial`.

    Example:
        >>> out, lse = flash_attn_combine(torch.randn(3, 2, 16, 4, 8), torch.randn(3, 2, 16, 4))
    """
    check_rank("out_partial", out_partial, ("parts", *DENSE_AXES))
    check_rank("lse_partial", lse_partial, ("parts", *DENSE_AXES[:-1]))
    merged, lse = merge_attention(out_partial, lse_partial.transpose(-2, -1))
    lse = lse.transpose(-2, -1)  # the TorchScript exporter to ONNX lacks `.mT`
    merged = merged if out_dtype is None else merged.to(out_dtype)
    if out is None:
        return merged, lse
    if not isinstance(out, Tensor) or (out.shape, out.dtype) != (merged.shape, merged.dtype):
        raise ValueError(f"out must be {describe(merged)}, got {describe(out)}")
    return out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *tuning: Any,
    **more_tuning: Any,
) -> Tensor:
    """An empty `scheduler_metadata`: our back ends plan each call themselves.

    Example:
        >>> metadata = get_scheduler_metadata(2, 1, 32, 4, 4, 8, torch.tensor([5, 7]), causal=True)
    """
    return cache_seqlens.new_empty(0, dtype=torch.int32)
