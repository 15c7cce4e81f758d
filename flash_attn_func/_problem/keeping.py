"""Whether autograd will keep an operand, and the form in which it can."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch_internals import has_values, may_carry_derivative
from .._torch_internals.tracers import is_tracing


def unexpanded(tensor: Tensor) -> Tensor:
    """Undo `expand`, unless each element needs its own derivative or a trace could outlive it."""
    if is_tracing() or 0 not in (strides := tensor.stride()):
        return tensor
    if may_carry_derivative(tensor) or not has_values(tensor):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def savable(tensor: Tensor) -> Tensor:
    """Autograd refuses to keep a tensor that was made under inference mode, so copy one."""
    if tensor.is_inference() and torch.is_grad_enabled():
        return unexpanded(tensor).clone().expand(tensor.shape)
    return tensor


def is_recorded(*values: object) -> bool:
    """Whether autograd, at any level, may keep the operands of an operation on these."""
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and may_carry_derivative(value) for value in values
    )
