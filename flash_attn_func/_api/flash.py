"""flash-attn's six attention functions, with every derivative."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._interface.arguments import DENSE_AXES, PACKED_AXES, dense_request, packed_request
from .._interface.attend import attend
from .._interface.tensors import unpack
from .._mods.callables import MaskMod, ScoreMod
from .leaf import leaf
from .overloads import typed_by_flags


@typed_by_flags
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

    The parameters up to `return_attn_probs` have flash-attn 2.8.3's names, order and defaults.
    q, k and v may be float16, bfloat16, float32 or float64, on any device, with any strides and
    head dim. Autocast casts them as it does for torch's SDPA. Small tensors may also be lists or
    NumPy arrays, in any fitting dtype and on any device. One made under `inference_mode` is copied
    when training needs it.

    Args:
        q: (batch, seqlen_q, heads, headdim).
        k: (batch, seqlen_k, kv_heads, headdim). Head h uses kv head h // (heads // kv_heads).
        v: (batch, seqlen_k, kv_heads, headdim_v).
        dropout_p: The probability of dropping a weight, below 1. Pass 0.0 for evaluation.
        softmax_scale: Defaults to 1 / sqrt(headdim). It may be any number that is finite in the
            lse's dtype, or a one-element tensor, which is differentiable.
        causal: Query i sees the keys j <= p, so by default the last query sees every key.
        window_size: (left, right). Query i sees p - left <= j <= p + right. A side is unbounded
            if it is negative or None. A pair that FlashAttention-4 reads as a moved diagonal, such
            as (None, -1) or (5, -2), is refused. `q_offset` moves the diagonal here.
        softcap: 0.0 leaves the scores uncapped, as does a cap above 1e31, or 1e292 in float64.
            A derivative in it is refused.
        alibi_slopes: (heads,) or (batch, heads). Differentiable. Distances count up to about 2^58.
        deterministic: Make the backward pass bitwise repeatable on every back end.
        return_attn_probs: Return (out, lse, S_dmask) as flash-attn does. The last two have no
            derivative, and lse is +inf for a row with no key and no sink.
        attn_mask: Broadcastable to (batch, heads, seqlen_q, seqlen_k). Bool, where True attends,
            or additive and differentiable. It is read at its own size.
        q_segment_ids: Integers (batch, seqlen_q). Equal ids attend; a negative id is padding.
        kv_segment_ids: Integers (batch, seqlen_k). Defaults to q's if the lengths are equal.
        q_offset: Any int, or integers of shape () or (batch,). Defaults to seqlen_k - seqlen_q.
        sinks: (heads,) logits that join each softmax denominator. Differentiable.
        return_lse: Return (out, lse) with a differentiable lse, the log of each denominator.
            It is -inf for a row with no key and no sink. This excludes `return_attn_probs`.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns a pair's new score, as in
            FlexAttention. The tensors that it captures are differentiable. q_idx is i, not p.
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` returns True where the query may see the key.

    Returns:
        out (batch, seqlen_q, heads, headdim_v), and on request lse (batch, heads, seqlen_q), a
        natural log in float32, or in float64 for float64 input. S_dmask is empty without dropout,
        and otherwise (batch, heads, seqlen_q, seqlen_k) with both lengths rounded up to 128. Its
        sign bit is set where a weight was dropped. As in flash-attn, rely on its signs alone.

    Raises:
        ValueError: For a bad argument, which the message names, before any kernel runs.
        TypeError: Likewise.

    Example:
        >>> q, k, v = torch.randn(3, 2, 128, 4, 32)
        >>> def loss(q):
        ...     return flash_attn_func(q, k, v, causal=True).square().sum()
        >>> _, hvp = torch.func.jvp(torch.func.grad(loss), (q,), (torch.randn_like(q),))
        >>> hvp.shape
        torch.Size([2, 128, 4, 32])

    Note: NaN and inf
        A key that no query sees may hold NaN. A NaN or inf in a token that does take part can reach
        other queries and keys of its batch row and kv head, even hidden ones, because 0 * NaN is
        NaN in plain attention too. So do not rely on `attn_mask`, or on segment ids that
        interleave, to keep NaN in one segment from the others.

    Note: A tensor scale with float16 or bfloat16 input
        It is as accurate as a float. It is read as one if it is on the CPU and has no derivative,
        outside `vmap` and tracing, in a call without dropout. Otherwise the call runs in float32
        and rounds its result once, so kernels for half types decline it. To keep those kernels,
        pass a float, or multiply q by the scale yourself and accept that rounding. Forcing one of
        them with `use_backend` does the latter.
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


@typed_by_flags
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
    """`flash_attn_func` with kv of shape (batch, seqlen_k, 2, kv_heads, headdim).

    Example:
        >>> q, kv = torch.randn(2, 16, 4, 8), torch.randn(2, 64, 2, 1, 8)
        >>> flash_attn_kvpacked_func(q, kv).shape
        torch.Size([2, 16, 4, 8])
    """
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


@typed_by_flags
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
    """`flash_attn_func` with qkv of shape (batch, seqlen, 3, heads, headdim).

    Example:
        >>> flash_attn_qkvpacked_func(torch.randn(2, 16, 3, 4, 8), window_size=(4, 0)).shape
        torch.Size([2, 16, 4, 8])
    """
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


@typed_by_flags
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
    `q_offset` defaults to each sequence's own difference of lengths.

    Offsets start at 0, never decrease, and end within the tokens. On the CPU, bad offsets or too
    small a `max_seqlen` raise ValueError. Elsewhere they fail a device-side assert, so that the
    host never waits.

    Pages are read in place where the back end can. A call that autograd records, or that has
    dropout, first copies the pages in use, so the pools may be overwritten before its backward
    pass. On a GPU and under tracing, that copy has room for batch * max_seqlen_k tokens.

    Args:
        q: (total_q, heads, headdim).
        k: (total_k, kv_heads, headdim), or (blocks, page_size, kv_heads, headdim) if paged.
        v: As k, with a head dim of its own.
        cu_seqlens_q: (batch + 1,) offsets, from 0. Tokens past the last one give zeros.
        cu_seqlens_k: Likewise for the keys.
        max_seqlen_q: At least the length of the longest query sequence.
        max_seqlen_k: Likewise for the keys.
        block_table: (batch, pages), the blocks that hold each sequence's keys and values. Pages
            may have any size, and the pools are differentiable.

    Returns:
        out (total_q, heads, headdim_v), and on request lse (heads, total_q).
        S_dmask takes its lengths from the two `max_seqlen`.

    Example:
        >>> x, cu = torch.randn(9, 4, 8), torch.tensor([0, 4, 9])  # sequences of 4 and 5 tokens
        >>> flash_attn_varlen_func(x, x, x, cu, cu, 5, 5, causal=True).shape
        torch.Size([9, 4, 8])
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


@typed_by_flags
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
    """`flash_attn_varlen_func` with kv of shape (total_k, 2, kv_heads, headdim).

    Example:
        >>> q, kv = torch.randn(2, 4, 8), torch.randn(9, 2, 4, 8)
        >>> cu_q, cu_k = torch.tensor([0, 1, 2]), torch.tensor([0, 4, 9])
        >>> flash_attn_varlen_kvpacked_func(q, kv, cu_q, cu_k, 1, 5).shape
        torch.Size([2, 4, 8])
    """
    k, v = unpack("kv", kv, PACKED_AXES)
    request = packed_request(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, deterministic=deterministic,
        return_attn_probs=return_attn_probs, q_offset=q_offset, sinks=sinks, return_lse=return_lse,
        score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    return attend(request.with_result_layout("kv"))


@typed_by_flags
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
    """`flash_attn_varlen_func` with qkv of shape (total, 3, heads, headdim).

    Example:
        >>> qkv, cu = torch.randn(9, 3, 4, 8), torch.tensor([0, 4, 9])
        >>> flash_attn_varlen_qkvpacked_func(qkv, cu, 5).shape
        torch.Size([9, 4, 8])
    """
    q, k, v = unpack("qkv", qkv, PACKED_AXES)
    request = packed_request(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, deterministic=deterministic,
        return_attn_probs=return_attn_probs, q_offset=q_offset, sinks=sinks, return_lse=return_lse,
        score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    return attend(request.with_result_layout("qkv"))
