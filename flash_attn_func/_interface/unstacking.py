"""Splits a packed qkv or kv, with a backward pass that need not copy to join the gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import dispatch_is_idle, is_unobserved, transforms_active


def unstack(packed: Tensor) -> Sequence[Tensor]:
    """`packed.unbind(-3)`."""
    is_plain = not torch.compiler.is_compiling() and not transforms_active()
    if is_plain and packed.requires_grad and torch.is_grad_enabled() and dispatch_is_idle([packed]):
        return Unstack.apply(packed)
    return packed.unbind(-3)


class Unstack(torch.autograd.Function):
    """Never applied under torch.func, so it can be old-style, which costs less."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor) -> Sequence[Tensor]:
        return packed.unbind(-3)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and is_unobserved(gradients):
            whole = _common_tensor(gradients)
            if whole is not None:
                return whole
        return torch.stack(gradients, -3)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Sequence[Tensor]:
        return tangent.unbind(-3)


def _common_tensor(parts: Sequence[Tensor]) -> Tensor | None:
    """The contiguous tensor that `unbind(-3)` would split into these very parts, if any."""
    first = parts[0]
    shape = (*first.shape[:-2], len(parts), *first.shape[-2:])
    if first.storage_offset() or first.untyped_storage().nbytes() != len(parts) * first.nbytes:
        return None
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # Not a view, which its owner could not edit in place.
    whole = first.new_empty(0).set_(first.untyped_storage(), 0, shape, strides)
    return whole if all(map(Tensor.is_set_to, parts, whole.unbind(-3))) else None
