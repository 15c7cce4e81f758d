"""torch's `scaled_dot_product_attention`, translated into a call of our core."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._api.leaf import leaf
from ..._core.kernels import uncompiled
from ..._interface.arguments import heads_first_request
from ..._interface.attend import attend
from ..._interface.scalars import as_bool, as_float, describe
from ..._interface.scale import as_scale
from ..._problem.keeping import savable
from ..._torch_internals.context_parallel import is_context_parallel
from ..._torch_internals.interception import torch_sdpa
from ..._torch_internals.sizes import is_any_known_zero, is_known
from ..._torch_internals.tracers import is_jit_tracing
from ..._tracing.fx import record_if_proxied
from ..._tracing.indices import checked_indices
from ..._tracing.subclasses import is_causal_bias, is_plain_call, overriding, subclassed
from .across_ranks import attend_to_whole_sequence
from .broadcasting import attend_any_rank, check_mask, result_axes, with_rank
from .conventions import (
    as_fused_result,
    as_unfused_result,
    laid_out_like,
    mask_to_keep,
    torch_would_fuse,
    torch_would_fuse_as_one_row,
)
from .jagged import are_jagged_sequences, attend_jagged
from .subclasses import HandBack, first_opaque, tensor_likes, warn_of_nested, warn_of_subclass


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, differentiable to any order.

    A tensor subclass that only carries metadata keeps every derivative, and gives the result the
    type and metadata that torch's function would. Jagged nested tensors of shape (batch, heads,
    ragged length, dim) run as packed sequences, and take `is_causal` but no mask. Other nested
    tensors, subclasses with a `__torch_dispatch__` other than DTensor, and those that compute SDPA
    themselves go to torch's function, with a warning.

    - On the CPU the result has the strides that torch's would have. On other devices a 4-D result
      is laid out like the query.
    - Wherever torch allows it, the result can be edited in place, and a mask can be refilled before
      the backward pass or come from `inference_mode`. For this, training copies a bool mask, as
      torch does, and a float mask where torch would not fuse the call.
    - Editing query, key, value or a mask that requires grad before the backward pass raises, as
      with torch's fused kernels.
    - Dropout has torch's distribution, but another mask for a given seed.
    - `torch.nn.attention.sdpa_kernel` has no effect; see `use_backend`.
    - Inside torch's `context_parallel`, it attends to the tokens of all ranks.

    Args:
        query: (..., heads, length_q, dim). The leading axes of all three tensors broadcast.
        key: (..., kv_heads, length_k, dim).
        value: (..., kv_heads, length_k, dim_v).
        attn_mask: Broadcastable to (..., heads, length_q, length_k). Bool, where True attends, or
            additive and differentiable, or a `torch.nn.attention.bias.CausalBias`. A broadcast
            mask is read at its own size.
        dropout_p: The probability of dropping an attention weight. Pass 0.0 for evaluation.
        is_causal: Query i sees the keys j <= i. A tensor `attn_mask` applies as well.
        scale: Defaults to 1 / sqrt(dim). A tensor is differentiable.
        enable_gqa: Let kv_heads be any divisor of heads.

    Returns:
        (..., heads, length_q, dim_v). A query that sees no key gives zeros.

    Example:
        >>> x = torch.randn(1, 2, 16, 8)
        >>> def attend(x):
        ...     return scaled_dot_product_attention(x, x, x, is_causal=True)
        >>> out, tangent = torch.func.jvp(attend, (x,), (torch.randn_like(x),))
        >>> tangent.shape
        torch.Size([1, 2, 16, 8])
    """
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if is_context_parallel():
        return uncompiled(attend_to_whole_sequence, *arguments)
    if not is_dynamo_compiling() and is_plain_call(arguments) and not _any_nested(arguments[:4]):
        return heads_first_attention(*arguments, None)
    node = record_if_proxied(scaled_dot_product_attention, arguments, {}, arguments)
    if node is not None:
        return node

    # A CausalBias is a tensor of arbitrary values whose attributes no graph can carry.
    bias: Any = attn_mask if is_causal_bias(attn_mask) else None
    mask = attn_mask if bias is None else None
    tensors = query, key, value, mask
    if _any_nested(tensors):
        if are_jagged_sequences(query, key, value):
            return attend_jagged(*arguments)
        warn_of_nested()
        return _call_torch(*arguments)
    if (wrappers := tensor_likes(tensors)) or subclassed(tensors):
        if overriders := [*wrappers, *overriding(tensors)]:
            hand_back = HandBack(scaled_dot_product_attention)
            with hand_back:
                out = _call_torch(*arguments)
            if not hand_back.was_used:
                warn_of_subclass(overriders[0])
            return out
        if (opaque := first_opaque(tensors)) is not None:
            warn_of_subclass(opaque)
            return _call_torch(*arguments)

    lower_right = None
    if bias is not None:
        if is_causal:
            raise ValueError("attn_mask is a CausalBias, so is_causal must be False, got True")
        is_causal = True
        if bias.variant.name == "LOWER_RIGHT" and bias.seq_len_q != bias.seq_len_kv:
            lower_right = bias.seq_len_q, bias.seq_len_kv
    return heads_first_attention(
        query, key, value, mask, dropout_p, is_causal, scale, enable_gqa, lower_right
    )


# nnScaler patches a leaf in the module that `__module__` names, where callers look it up.
scaled_dot_product_attention.__module__ = "flash_attn_func"


def _any_nested(values: tuple[object, ...]) -> bool:
    return True in [x.is_nested for x in values if isinstance(x, Tensor)]


def _call_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | Tensor | None,
    enable_gqa: bool,
) -> Tensor:
    if isinstance(scale, Tensor):  # torch would read it as a number, and drop its derivatives
        if scale.numel() != 1 or scale.is_complex():
            raise ValueError(f"scale must be one real number, got {describe(scale)}")
        query, scale = query * scale.reshape(()).to(query.device), 1.0
    return torch_sdpa(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


@leaf
def heads_first_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | Tensor | None,
    enable_gqa: bool,
    lower_right: tuple[int, int] | None,
) -> Tensor:
    """`lower_right` holds the lengths of a causal mask that is aligned at that corner."""
    is_causal, enable_gqa = as_bool("is_causal", is_causal), as_bool("enable_gqa", enable_gqa)
    dropout_p = as_float("dropout_p", dropout_p)
    if not 0.0 <= dropout_p <= 1.0:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    leading = result_axes(query, key, value, enable_gqa)
    if scale is not None and not isinstance(scale, Tensor):
        scale = as_scale("scale", scale, query.dtype)
    (*_, length_q, dim), (*_, length_k, value_dim) = query.shape, value.shape
    if lower_right is not None and tuple(lower_right) != (length_q, length_k):
        raise ValueError(
            f"attn_mask must be a CausalBias of size {length_q, length_k}, got {lower_right}"
        )
    if mask is not None:
        check_mask(mask, (*leading, length_q, key.shape[-2]), query.device)

    if is_known(dim == 0):  # every score is 0
        query, key = (torch.nn.functional.pad(_still_empty(x), (0, 1)) for x in (query, key))
    if is_any_known_zero(value_dim, *leading):
        nothing = sum(x[..., :0].sum() for x in (query, key, value))  # stays on the graph
        return _still_empty(query.new_zeros((*leading, length_q, value_dim))) + nothing

    fused = torch_would_fuse(query, key, value, mask, dropout_p, enable_gqa)
    if mask is not None:
        mask = with_rank(mask_to_keep(mask, (query, key, value, scale), fused), len(leading) + 2)
    options = {
        "dropout_p": 0.0 if dropout_p == 1.0 else dropout_p,
        "softmax_scale": scale,
        "causal": is_causal,
        "q_offset": 0 if is_causal and lower_right is None else None,
    }
    out: Any
    if fused and not is_jit_tracing():  # four axes, and none to broadcast
        out = attend(heads_first_request(query, key, value, mask, **options))
    else:
        tensors = [with_rank(savable(x), len(leading) + 2) for x in (query, key, value)]
        out = attend_any_rank(
            leading, tensors if mask is None else [*tensors, mask], enable_gqa, options
        )
    if dropout_p == 1.0:
        out = out * 0.0
    if fused:
        return as_fused_result(out, query)
    out = as_unfused_result(out)
    if torch_would_fuse_as_one_row(query, key, value, mask, dropout_p, enable_gqa):
        return laid_out_like(query[None], out[None])[0]
    return out


def _still_empty(tensor: Tensor) -> Tensor:
    """torch.jit.trace keeps a shortcut for empty input, so the trace must refuse any other."""
    count: object = tensor.numel()
    if not isinstance(count, Tensor):
        return tensor
    return tensor + checked_indices(count, 1, "a size that was 0 in the traced example")
