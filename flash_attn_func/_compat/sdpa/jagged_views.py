"""From a jagged tensor to its values and back, differentiable to any order.

torch's own way back, `nested_tensor_from_jagged`, has no second derivative. Each Function returns
a detached alias, which autograd lets the caller edit and whose edits it still notices.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._problem.keeping import is_recorded
from ..._torch_internals.jagged import structure_of
from ..._torch_internals.tracers import is_tracing

Structure = dict[str, Any]  # the arguments of `nested_tensor_from_jagged`, less the values


def values_of(nested: Tensor) -> Tensor:
    return _Values.apply(nested) if _needs_function(nested) else nested.values()


def nested_from(values: Tensor, structure: Structure) -> Tensor:
    if _needs_function(values):
        return _Nested.apply(values, structure)
    return torch.nested.nested_tensor_from_jagged(values, **structure)


def _needs_function(tensor: Tensor) -> bool:
    return not is_tracing() and is_recorded(tensor)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nested: Tensor) -> Tensor:
        ctx.structure = structure_of(nested)
        return nested.values().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return nested_from(gradient, ctx.structure)


class _Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, structure: Structure) -> Tensor:
        ctx.set_materialize_grads(False)  # torch cannot make zeros of a ragged size
        return nested_from(values, structure).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return None if gradient is None else values_of(gradient), None
