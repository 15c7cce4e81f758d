"""Derivatives that torch would get wrong across ranks, and that no rule of ours can put right."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch_internals import transform_order
from ..._torch_internals.engine import in_backward
from .linear import as_tuple, is_recorded
from .tangents import inexact_among


def without_gradient(name: str, result: Any) -> Any:
    """The result, which raises only if a backward pass gets to it."""

    def refuse(_: Tensor) -> None:
        raise NotImplementedError(f"{name} has no gradient; detach its tensor")

    for tensor in as_tuple(result):
        if tensor.requires_grad:
            tensor.register_hook(refuse)
    return result


def without_second_derivative(name: str, results: Sequence[Tensor], advice: str) -> None:
    def refuse_graph(_: Tensor) -> None:
        if torch.is_grad_enabled():
            raise NotImplementedError(f"{name} does not support create_graph=True; {advice}")

    for tensor in results:
        if tensor.requires_grad:
            tensor.register_hook(refuse_graph)


def refuse_gradients_under_func(name: str, values: Iterable[Tensor]) -> None:
    """Plain autograd is left alone: programs count on its passing a gradient through unchanged."""
    passes_to_come = transform_order().count("R") - in_backward()
    if passes_to_come > 0 and is_recorded(list(inexact_among(values))):
        raise NotImplementedError(
            f"{name} would drop the gradient of its tensor. Detach the tensor, or use "
            "torch.distributed._functional_collectives"
        )
