"""The functions of `flash_attn_func.cute`, under the module name that FlashAttention-4 has too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._compat.flash_attn import cute, hopper

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bwd: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Any = None,
) -> tuple[Tensor, Tensor]:
    """The package's `flash_attn_func`, with every derivative. These arguments differ from it:

    Args:
        q: It may be fp8, with k and v. The call is then computed in bfloat16.
        qv: (batch, seqlen_q, heads, headdim_v). qv . v joins each score, and the scale defaults to
            1 / sqrt(headdim + headdim_v). It is the whole score if q and k are None. As in
            FlashAttention-4, that also holds if k is v and has a head dim of 512, and qv then
            defaults to q.
        window_size: (left, right), with None for no bound. A side of -2 or less moves the window
            off the diagonal: under (5, -2), a query sees the keys from 5 to 2 places before its
            own. A negative side is no bound if the other is negative or 0, as in (-1, -1) and
            (-1, 0). Other pairs, such as (5, -1), are refused, since releases of FlashAttention-4
            disagree on them.
        learnable_sink: (heads,), the package's `sinks`.
        return_lse: It has no effect, as the lse is always returned.

    Returns:
        (out, lse). lse is differentiable, and (batch, heads, seqlen_q), or with qv
        (batch, seqlen_q, heads). It is -inf for a row with no key and no sink.

    Example:
        >>> q = k = v = torch.randn(2, 16, 4, 8)
        >>> out, lse = flash_attn_func(q, k, v, causal=True, learnable_sink=torch.zeros(4))
    """
    cute.refuse(
        score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        block_sparse_tensors_bwd=block_sparse_tensors_bwd,
        gather_kv_indices=gather_kv_indices, scales=scales,
    )  # fmt: skip
    return cute.attend_by(
        hopper.attend_dense, q, k, v, qv, causal, window_size, learnable_sink,
        softmax_scale=softmax_scale, softcap=softcap, deterministic=deterministic,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bwd: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Any = None,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_func` over sequences laid end to end.

    Args:
        cu_seqlens_q: None if q is a padded batch of four axes. `cu_seqlens_k` is alike.
        max_seqlen_q: Defaults to all the tokens. `max_seqlen_k` is alike.
        seqused_q: (batch,), how many of each sequence's first tokens are in use. The rest give
            zeros. `seqused_k` is alike.
        page_table: (batch, pages), the blocks that hold each sequence. k and v are then
            (blocks, page_size, kv_heads, headdim), and `cu_seqlens_k` must be None.

    Returns:
        (out, lse). With `cu_seqlens_q`, lse is (heads, total_q), or with qv (total_q, heads).

    Example:
        >>> x, cu = torch.randn(9, 4, 8), torch.tensor([0, 4, 9])
        >>> out, lse = flash_attn_varlen_func(x, x, x, cu_seqlens_q=cu, cu_seqlens_k=cu)
    """
    cute.refuse(
        score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors, gather_kv_indices=gather_kv_indices,
        scales=scales,
    )  # fmt: skip
    return cute.attend_by(
        cute.attend_varlen, q, k, v, qv, causal, window_size, learnable_sink,
        cu_q=cu_seqlens_q, cu_k=cu_seqlens_k, longest_q=max_seqlen_q, longest_k=max_seqlen_k,
        seqused_q=seqused_q, seqused_k=seqused_k, page_table=page_table,
        softmax_scale=softmax_scale, softcap=softcap, deterministic=deterministic,
    )  # fmt: skip
