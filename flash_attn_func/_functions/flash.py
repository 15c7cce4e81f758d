"""flash-attn's six attention functions, with every derivative."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._interface.arguments import DENSE_AXES, PACKED_AXES, dense_request, packed_request
from .._interface.attend import attend
from .._interface.mods import MaskMod, ScoreMod
from .._interface.tensors import unpack
from . import overloads
from .leaf import leaf
from .overloads import typed_as


@typed_as(overloads.FlashAttnFunc)
@leaf
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    attn_mask: Tensor | None = None,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """Attention in memory linear in length, differentiable to any order in either mode.

    With p = i + q_offset the position of query i among the keys, its score for key j is

        score_mod(softcap * tanh(softmax_scale * q.k / softcap)) - slope * |p - j| + attn_mask

    A query that sees no key gives zeros, and so do its derivatives.

    Args:
        q: (batch, seqlen_q, heads, headdim).
        k: (batch, seqlen_k, kv_heads, headdim). Head h uses kv head h // (heads // kv_heads).
        v: (batch, seqlen_k, kv_heads, headdim_v).
        dropout_p: The probability of dropping an attention weight. Pass 0.0 for evaluation.
        softmax_scale: Defaults to 1 / sqrt(headdim). A tensor is differentiable.
        causal: Query i sees the keys j <= p, so by default the last query sees every key.
        window_size: (left, right). Query i sees p - left <= j <= p + right; -1 is unbounded.
        softcap: 0.0 leaves the scores uncapped.
        alibi_slopes: (heads,) or (batch, heads). Differentiable.
        deterministic: Make the backward pass bitwise repeatable on every back end.
        return_attn_probs: Return (out, lse, S_dmask) as flash-attn does. The last two have no
            derivative, lse is +inf for a row with no key, and S_dmask is empty without dropout.
        attn_mask: Broadcastable to (batch, heads, seqlen_q, seqlen_k). Bool, where True attends,
            or additive and differentiable.
        q_segment_ids: Integers (batch, seqlen_q). Equal ids attend; a negative id is padding.
        kv_segment_ids: Integers (batch, seqlen_k). Defaults to q's if the lengths are equal.
        q_offset: An int, or integers of shape () or (batch,). Defaults to seqlen_k - seqlen_q.
        sinks: (heads,) logits that join each softmax denominator. Differentiable.
        return_lse: Return (out, lse) with a differentiable lse, the log of each denominator.
            It is -inf for a row with no key and no sink.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns a pair's new score, as in
            FlexAttention. The tensors that it captures are differentiable. q_idx is i, not p.
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` returns True where the query may see the key.

    Returns:
        out (batch, seqlen_q, heads, headdim_v), and on request lse (batch, heads, seqlen_q).
    """
    request = dense_request(
        q, k, v,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, deterministic=deterministic,
        return_attn_probs=return_attn_probs, q_offset=q_offset, sinks=sinks, return_lse=return_lse,
        attn_mask=attn_mask, q_segment_ids=q_segment_ids, kv_segment_ids=kv_segment_ids,
        score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    return attend(request)


@typed_as(overloads.FlashAttnKvpackedFunc)
@leaf
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    attn_mask: Tensor | None = None,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """`flash_attn_func` with kv of shape (batch, seqlen_k, 2, kv_heads, headdim)."""
    k, v = unpack("kv", kv, DENSE_AXES)
    request = dense_request(
        q, k, v,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, deterministic=deterministic,
        return_attn_probs=return_attn_probs, q_offset=q_offset, sinks=sinks, return_lse=return_lse,
        attn_mask=attn_mask, q_segment_ids=q_segment_ids, kv_segment_ids=kv_segment_ids,
        score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    return attend(request.with_result_layout("kv"))


@typed_as(overloads.FlashAttnQkvpackedFunc)
@leaf
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    attn_mask: Tensor | None = None,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """`flash_attn_func` with qkv of shape (batch, seqlen, 3, heads, headdim)."""
    q, k, v = unpack("qkv", qkv, DENSE_AXES)
    request = dense_request(
        q, k, v,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, deterministic=deterministic,
        return_attn_probs=return_attn_probs, q_offset=q_offset, sinks=sinks, return_lse=return_lse,
        attn_mask=attn_mask, q_segment_ids=q_segment_ids, kv_segment_ids=kv_segment_ids,
        score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    return attend(request.with_result_layout("qkv"))


@typed_as(overloads.FlashAttnVarlenFunc)
@leaf
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """`flash_attn_func` over sequences laid end to end; "batch" counts the sequences.

    For `score_mod` and `mask_mod`, b is the sequence, and positions count from its start.

    Args:
        q: (total_q, heads, headdim).
        k: (total_k, kv_heads, headdim), or (blocks, page_size, kv_heads, headdim) if paged.
        v: As k, with a head dim of its own.
        cu_seqlens_q: (batch + 1,) offsets, from 0. Tokens past the last one give zeros.
        cu_seqlens_k: Likewise for the keys.
        max_seqlen_q: At least the length of the longest query sequence.
        max_seqlen_k: Likewise for the keys.
        block_table: (batch, pages), the blocks that hold each sequence's keys and values.

    Returns:
        out (total_q, heads, headdim_v), and on request lse (heads, total_q).
    """
    request = packed_request(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, deterministic=deterministic,
        return_attn_probs=return_attn_probs, q_offset=q_offset, sinks=sinks, return_lse=return_lse,
        block_table=block_table,
        score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    return attend(request)


@typed_as(overloads.FlashAttnVarlenKvpackedFunc)
@leaf
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    q_offset: int | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """`flash_attn_varlen_func` with kv of shape (total_k, 2, kv_heads, headdim)."""
    k, v = unpack("kv", kv, PACKED_AXES)
    request = packed_request(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, deterministic=deterministic,
        return_attn_probs=return_attn_probs, q_offset=q_offset, sinks=sinks, return_lse=return_lse,
        score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    return attend(request.with_result_layout("kv"))


@typed_as(overloads.FlashAttnVarlenQkvpackedFunc)
@leaf
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    q_offset: int | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """`flash_attn_varlen_func` with qkv of shape (total, 3, heads, headdim)."""
    q, k, v = unpack("qkv", qkv, PACKED_AXES)
    request = packed_request(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, deterministic=deterministic,
        return_attn_probs=return_attn_probs, q_offset=q_offset, sinks=sinks, return_lse=return_lse,
        score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    return attend(request.with_result_layout("qkv"))
