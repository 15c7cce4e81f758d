"""`merge_attention`: attention over a union of key sets, from attention over each."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from .._distributed.detection import is_dtensor
from .._interface.scalars import describe
from .._problem import accumulation_dtype
from .._torch_internals.transforms import shows_tangent, wrapped_layers
from .._tracing.fx import record_if_proxied


def merge_attention(
    outs: Iterable[Tensor] | Tensor, lses: Iterable[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """Combine the results of the same queries over disjoint sets of keys.

    The result is that of one call over all the keys, and so is each of its derivatives:

        lse = log(sum_i exp(lse_i))        out = sum_i exp(lse_i - lse) * out_i

    Compute each part with `return_lse=True`: the lse of `return_attn_probs=True` has no derivative,
    and is refused. Give sinks to one part only, and use `q_offset` to place each part's keys
    for `causal`, windows and ALiBi. Sums are taken in float32 or wider. In a running merge, keep
    the total in float32 so that it is rounded once. The `distributed` module exports this too.

    Args:
        outs: The parts' outputs, in a sequence or stacked along a new first axis. Each is
            (batch, seqlen_q, heads, headdim_v), or (total_q, heads, headdim_v) if packed.
        lses: Likewise, each (batch, heads, seqlen_q), or (heads, total_q) if packed. An infinity
            of either sign marks a row that has no key in that part.

    Returns:
        (out, lse), shaped like one part, so they can be merged again. out has the widest dtype
        in `outs`. A row with no key in any part gives zeros and an lse of -inf.

    Example:
        >>> from flash_attn_func import flash_attn_func
        >>> q, k, v = torch.randn(3, 2, 16, 4, 8)
        >>> first = flash_attn_func(q, k[:, :10], v[:, :10], return_lse=True)
        >>> second = flash_attn_func(q, k[:, 10:], v[:, 10:], return_lse=True)
        >>> out, lse = merge_attention(*zip(first, second))
        >>> torch.allclose(out, flash_attn_func(q, k, v), atol=1e-5)
        True
    """
    given = [x for xs in (outs, lses) for x in (xs if isinstance(xs, (list, tuple)) else (xs,))]
    node = record_if_proxied(merge_attention, (outs, lses), {}, given, is_plain_torch=True)
    if node is not None:
        return node
    outs, lses = _as_parts("outs", outs), _as_parts("lses", lses)
    _check_parts(outs, lses)
    dtype = reduce(torch.promote_types, (out.dtype for out in outs))

    # Filling rows without a key cuts their derivatives, which infinities would turn into NaN.
    logits = [x.to(accumulation_dtype(dtype)).masked_fill(x.isinf(), -torch.inf) for x in lses]
    # Not torch.maximum, which the DTensor of torch 2.6 lacks.
    peak = reduce(lambda a, b: a.where(a > b, b), (logit.detach() for logit in logits))
    no_key = peak == -torch.inf
    peak = peak.masked_fill(no_key, 0.0)
    shares = [(logit - peak).exp() for logit in logits]
    total = reduce(torch.add, shares).masked_fill(no_key, 1.0)

    weights = ((share / total).transpose(-2, -1).unsqueeze(-1) for share in shares)
    merged = reduce(torch.add, (out * weight for out, weight in zip(outs, weights, strict=True)))
    return merged.to(dtype), (total.log() + peak).masked_fill(no_key, -torch.inf)


def _as_parts(name: str, parts: object) -> tuple[Tensor, ...]:
    if isinstance(parts, Tensor) and parts.dim() > 0:
        parts = parts.unbind()
    if isinstance(parts, Tensor) or not isinstance(parts, Iterable):
        raise TypeError(f"{name} must be a sequence of tensors, got {describe(parts)}")
    parts = tuple(parts)
    for i, part in enumerate(parts):
        if not isinstance(part, Tensor) or not part.is_floating_point():
            raise TypeError(f"{name}[{i}] must be a floating tensor, got {describe(part)}")
    return parts


def _check_parts(outs: tuple[Tensor, ...], lses: tuple[Tensor, ...]) -> None:
    if len(outs) != len(lses) or not outs:
        raise ValueError(
            f"outs and lses must have one length, of at least 1, got {len(outs)} and {len(lses)}"
        )
    shape, device = tuple(outs[0].shape), outs[0].device
    if len(shape) not in (3, 4):
        raise ValueError(
            "outs[0] must have shape (batch, seqlen, heads, headdim) or (total, heads, headdim), "
            f"got {shape}"
        )
    lse_shape = (*shape[:-3], shape[-2], shape[-3])
    for name, parts, expected in (("outs", outs, shape), ("lses", lses, lse_shape)):
        for i, part in enumerate(parts):
            if tuple(part.shape) != expected or part.device != device:
                raise ValueError(
                    f"{name}[{i}] must have shape {expected} on {device} to match outs[0], "
                    f"got {tuple(part.shape)} on {part.device}"
                )
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if len(outs) > 1 and _has_derivative(out) and not _has_derivative(lse):
            raise ValueError(
                f"outs[{i}] has a derivative but lses[{i}] has none, so those in q and k would be "
                "wrong. Use return_lse=True, as the lse of return_attn_probs is detached. If this "
                "lse is meant to be constant, add 0 * out.sum() to it"
            )


def _has_derivative(tensor: Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return torch.is_grad_enabled() and tensor.requires_grad
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in wrapped_layers(tensor))
    # A DTensor has no forward mode, and on torch 2.6 fails when asked for its tangent.
    return is_recorded or (not is_dtensor(tensor) and shows_tangent(tensor))
