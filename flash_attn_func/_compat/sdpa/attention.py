"""torch's `scaled_dot_product_attention`, translated into a call of our core."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor

from ..._api.leaf import leaf
from ..._interface.arguments import MASK_DTYPES, heads_first_request
from ..._interface.attend import attend
from ..._interface.scalars import as_bool, as_float, describe
from ..._interface.scale import as_scale
from ..._interface.tensors import as_broadcast, broadcasts
from ..._problem.keeping import savable, unexpanded
from ..._torch_internals.interception import torch_sdpa
from ..._torch_internals.sizes import are_known_equal, is_assured, is_known
from ..._torch_internals.tracers import is_jit_tracing
from ..._tracing.fx import record_if_proxied
from ..._tracing.indices import checked_indices
from ..._tracing.subclasses import is_causal_bias, overriding, subclassed
from .conventions import (
    as_fused_result,
    as_unfused_result,
    laid_out_like,
    mask_to_keep,
    torch_would_fuse,
    torch_would_fuse_as_one_row,
)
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
    type and metadata that torch's function would. Nested tensors, subclasses with a
    `__torch_dispatch__` other than DTensor, and those that compute SDPA themselves go to torch's
    function, with a warning.

    - On the CPU the result has the strides that torch's would have. On other devices a 4-D result
      is laid out like the query.
    - Wherever torch allows it, the result can be edited in place, and a mask can be refilled before
      the backward pass or come from `inference_mode`. For this, training copies a bool mask, as
      torch does, and a float mask where torch would not fuse the call.
    - Editing query, key, value or a mask that requires grad before the backward pass raises, as
      with torch's fused kernels.
    - Dropout has torch's distribution, but another mask for a given seed.
    - `torch.nn.attention.sdpa_kernel` has no effect; see `use_backend`.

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
    node = record_if_proxied(scaled_dot_product_attention, arguments, {}, arguments)
    if node is not None:
        return node

    # A CausalBias is a tensor of arbitrary values whose attributes no graph can carry.
    bias: Any = attn_mask if is_causal_bias(attn_mask) else None
    mask = attn_mask if bias is None else None
    tensors = query, key, value, mask
    if any(isinstance(x, Tensor) and x.is_nested for x in tensors):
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
    leading = _leading_shape(query, key, value, enable_gqa)
    if scale is not None and not isinstance(scale, Tensor):
        scale = as_scale("scale", scale, query.dtype)
    lengths = query.shape[-2], key.shape[-2]
    if lower_right is not None and tuple(lower_right) != lengths:
        raise ValueError(f"attn_mask must be a CausalBias of size {lengths}, got {lower_right}")
    if mask is not None:
        _check_mask(mask, (*leading, *lengths), query.device)

    if is_known(query.shape[-1] == 0):  # every score is 0
        query, key = (torch.nn.functional.pad(_still_empty(x), (0, 1)) for x in (query, key))
    if any(is_known(size == 0) for size in (value.shape[-1], *leading)):
        nothing = sum(x[..., :0].sum() for x in (query, key, value))  # stays on the graph
        return _still_empty(query.new_zeros((*leading, lengths[0], value.shape[-1]))) + nothing

    fused = torch_would_fuse(query, key, value, mask, dropout_p, enable_gqa)
    if mask is not None:
        mask = _with_rank(mask_to_keep(mask, (query, key, value, scale), fused), len(leading) + 2)
    options = {
        "dropout_p": 0.0 if dropout_p == 1.0 else dropout_p,
        "softmax_scale": scale,
        "causal": is_causal,
        "q_offset": 0 if is_causal and lower_right is None else None,
    }
    if fused and not is_jit_tracing():  # four axes, and none to broadcast
        out = cast(Tensor, attend(heads_first_request(query, key, value, mask, **options)))
    else:
        tensors = [_with_rank(savable(x), len(leading) + 2) for x in (query, key, value)]
        out = _attend_any_rank(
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


def _attend_any_rank(
    leading: tuple[int, ...], tensors: list[Tensor], enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    """`tensors` are the query, key, value and any mask, each with all the leading axes."""
    # Kernels take far more batch rows than heads, so a lone leading axis is the batch.
    has_heads = len(leading) > 1 or (enable_gqa and len(leading) == 1)
    *batch, heads = leading if has_heads else (*leading, 1)
    if not has_heads:
        tensors = [x.unsqueeze(-3) for x in tensors]
    if not batch:
        batch, tensors = [1], [x.unsqueeze(0) for x in tensors]
    out = _attend_folded(batch, heads, *tensors, **options)
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[-2:])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's shape before its last two axes."""
    named = {"query": query, "key": key, "value": value}
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got {describe(tensor)}")
    q, k, v = query.shape, key.shape, value.shape
    for name, sizes in zip(named, (q, k, v), strict=True):
        if len(sizes) < 2:
            raise ValueError(f"{name} must have shape (..., length, dim), got {tuple(sizes)}")

    def error(requirement: str) -> ValueError:
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in named.items())
        return ValueError(f"{requirement}, got {shapes}")

    if not is_assured(q[-1] == k[-1]):
        raise error("query and key must have one last dimension")
    if not is_assured(k[-2] == v[-2]):
        raise error("key and value must have one length")
    if are_known_equal(q[:-2], k[:-2]) and are_known_equal(q[:-2], v[:-2]) and not is_jit_tracing():
        return tuple(q[:-2])
    rank = max(tensor.dim() for tensor in named.values())
    shapes = [[1] * (rank - x.dim()) + list(x.shape[:-2]) for x in named.values()]
    if enable_gqa and rank > 2:
        heads = shapes[0][-1]
        for shape in shapes[1:]:
            if not is_known(shape[-1] == heads) and not (
                is_assured(shape[-1] != 0) and is_assured(heads % shape[-1] == 0)
            ):
                raise error("the heads of key and value must divide the heads of query")
            shape[-1] = heads
    leading = []
    for axis in zip(*shapes, strict=True):
        full = axis[0]
        # Comparing with 1 can pin an exported size.
        if not all(is_known(size == full) for size in axis):
            full = next(size for size in axis if not is_known(size == 1))
        if not all(broadcasts(size, full) for size in axis):
            hint = "" if enable_gqa else " (grouped heads need enable_gqa=True)"
            raise error(f"the leading axes must broadcast{hint}")
        leading.append(_traced_broadcast(axis) if is_jit_tracing() else full)
    return tuple(leading)


def _traced_broadcast(sizes: Sequence[object]) -> Any:
    """torch.jit.trace gives sizes as tensors. It would keep any choice between them in Python,
    though a 1 in the example may be longer in a later call, and a longer axis may be 1."""
    traced = [size for size in sizes if isinstance(size, Tensor)]
    return reduce(lambda first, second: torch.where(first == 1, second, first), traced)


def _check_mask(mask: object, scores: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(mask, Tensor) or mask.dtype not in MASK_DTYPES:
        raise TypeError(f"attn_mask must be a bool or floating tensor, got {describe(mask)}")
    if mask.device != device:
        raise ValueError(f"attn_mask must be on query's device, {device}, got {mask.device}")
    names = [f"axis {axis}" for axis in range(len(scores) - 2)] + ["length_q", "length_k"]
    as_broadcast("attn_mask", mask, dict(zip(names, scores, strict=True)), exact_last=False)


def _attend_folded(
    batch: list[int],
    heads: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    **options: object,
) -> Tensor:
    """Every tensor, like the result, has the axes (*batch, heads, rows, columns)."""
    kv_heads = key.shape[-3]
    if is_jit_tracing() and (kv_heads == value.shape[-3] or 1 in (kv_heads, value.shape[-3])):
        kv_heads = _traced_broadcast([kv_heads, value.shape[-3]])
    elif not is_assured(kv_heads == value.shape[-3]):
        kv_heads = math.lcm(int(kv_heads), int(value.shape[-3]))
        key, value = (x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (key, value))
    axes = list(range(len(batch)))
    order = axes
    if mask is not None and len(batch) > 1 and is_jit_tracing():
        # An axis that has size 1 in the example may be longer in a later call.
        mask = mask.expand(*batch, *mask.shape[-3:]).flatten(0, -4)
    elif mask is not None and len(batch) > 1:
        # Row b reads mask[b // (B // Bm)], so the axes that the mask spans go first.
        mask = unexpanded(mask)  # which flattening would copy
        spanned = [axis for axis in axes if not is_known(mask.shape[axis] == 1)]
        order = spanned + [axis for axis in axes if axis not in spanned]
        mask = mask.flatten(0, -4)

    def folded(tensor: Tensor, heads: int) -> Tensor:
        shape = (*batch, heads, *tensor.shape[-2:])
        if is_jit_tracing() or not are_known_equal(tensor.shape, shape):
            tensor = tensor.expand(shape)
        return tensor if len(batch) == 1 else tensor.movedim(order, axes).flatten(0, -4)

    query, key, value = folded(query, heads), folded(key, kv_heads), folded(value, kv_heads)
    request = heads_first_request(query, key, value, mask, **options)
    out = cast(Tensor, attend(request))
    if len(batch) > 1:
        out = out.reshape(*[batch[axis] for axis in order], *out.shape[1:]).movedim(axes, order)
    return out
