"""flash-attn's four `_flash_attn_*` functions, for code that has an autograd Function of its own.

ring-flash-attn reads their signatures without following a wrapper, so they take no decorator.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from ..._problem import round_up
from .passes import backward_into, forward_pass
from .repacking import as_offsets, keys_in_use, offsets_of, per_sequence


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The forward pass of `flash_attn_func`. Both out and lse are differentiable.

    Returns:
        (out, lse, S_dmask, rng_state). lse is +inf for a row with no key, and S_dmask is empty
        without `return_softmax` and dropout.

    Example:
        >>> q = k = v = torch.randn(2, 16, 4, 8)
        >>> out, lse, _, _ = _flash_attn_forward(q, k, v, 0.0, None, True, -1, -1, 0.0, None, False)
    """
    return forward_pass(
        q, k, v,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal,
        window_size=(window_size_left, window_size_right), softcap=softcap,
        alibi_slopes=alibi_slopes, return_softmax=return_softmax,
    )  # fmt: skip


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`_flash_attn_forward` for `flash_attn_varlen_func`.

    Sequence b uses its keys from `leftpad_k[b]` up to `seqused_k[b]`. Tokens past the last offset
    give zeros and count as rows with no key, whatever `zero_tensors` says.

    Example:
        >>> x, cu = torch.randn(9, 4, 8), torch.tensor([0, 4, 9])
        >>> out, lse, _, _ = _flash_attn_varlen_forward(x, x, x, cu, cu, 5, 5, 0.0, None, True)
    """
    if block_table is not None and leftpad_k is not None:
        raise ValueError("leftpad_k cannot be combined with block_table")
    if block_table is not None and seqused_k is not None:
        batch = as_offsets("cu_seqlens_k", cu_seqlens_k, q.device).shape[0] - 1
        cu_seqlens_k = offsets_of(per_sequence("seqused_k", seqused_k, batch, q.device))
    elif seqused_k is not None or leftpad_k is not None:
        k, v, cu_seqlens_k = keys_in_use(k, v, cu_seqlens_k, seqused_k, leftpad_k)
    return forward_pass(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal,
        window_size=(window_size_left, window_size_right), softcap=softcap,
        alibi_slopes=alibi_slopes, return_softmax=return_softmax, block_table=block_table,
    )  # fmt: skip


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Overwrite dq, dk and dv with the gradients for the weights exp(score - softmax_lse).

    So `out` and `softmax_lse` may be those of more keys than k holds, as in a ring. Dropout needs
    the `rng_state` of our `_flash_attn_forward`. Differentiating the gradients raises.

    Returns:
        The sum of dout * out in each row, (batch, heads, seqlen_q rounded up to 128).

    Example:
        >>> q, k, v, dout, dq, dk, dv = torch.randn(7, 2, 16, 4, 8)
        >>> options = 0.0, None, True, -1, -1, 0.0, None, False
        >>> out, lse, _, _ = _flash_attn_forward(q, k, v, *options)
        >>> _ = _flash_attn_backward(dout, q, k, v, out, lse, dq, dk, dv, *options)
    """
    delta = backward_into(
        (dq, dk, dv), dout, out, softmax_lse, rng_state, q, k, v,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal,
        window_size=(window_size_left, window_size_right), softcap=softcap,
        alibi_slopes=alibi_slopes, deterministic=deterministic,
    )  # fmt: skip
    return F.pad(delta, (0, round_up(q.shape[1], 128) - q.shape[1]))


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` for packed sequences. Tokens past the last offset get zeros.

    Returns:
        The sum of dout * out in each row, at the start of (heads, total_q + 128 * batch).

    Example:
        >>> q, k, v, dout, dq, dk, dv = torch.randn(7, 9, 4, 8)
        >>> cu = torch.tensor([0, 4, 9])
        >>> options = cu, cu, 5, 5, 0.0, None, True, -1, -1, 0.0, None, False
        >>> out, lse, _, _ = _flash_attn_varlen_forward(q, k, v, *options)
        >>> _ = _flash_attn_varlen_backward(dout, q, k, v, out, lse, dq, dk, dv, *options)
    """
    delta = backward_into(
        (dq, dk, dv), dout, out, softmax_lse, rng_state, q, k, v,
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal,
        window_size=(window_size_left, window_size_right), softcap=softcap,
        alibi_slopes=alibi_slopes, deterministic=deterministic,
    )  # fmt: skip
    return F.pad(delta, (0, 128 * (cu_seqlens_q.shape[0] - 1)))
