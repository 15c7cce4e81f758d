"""Derivatives that torch would get wrong across ranks, and that no rule of ours can put right."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch_internals import transform_order
from ..._torch_internals.engine import in_backward
from ..._torch_internals.reruns import node_that_runs
from ..._torch_internals.stack import frames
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


def _running_backwards() -> Iterator[int]:
    """The ids of the nodes whose `backward` is on the stack, innermost first."""
    nodes = (node_that_runs(frame, "backward") for frame in frames())
    return (id(node) for node in nodes if node is not None)


def without_later_pass(name: str, values: Iterable[Tensor]) -> None:
    """For a collective in a backward pass that autograd records. That may also be the rerun of a
    reentrant checkpoint, whose own pass then comes from within its `backward`."""
    owner = next(_running_backwards(), None)

    def refuse(_: Tensor) -> None:
        if owner is None or owner not in _running_backwards():
            raise NotImplementedError(
                f"{name} in a backward pass has no gradient; use torch.func.jvp of torch.func.grad"
            )

    for tensor in inexact_among(values):
        if tensor.requires_grad:
            tensor.register_hook(refuse)


def refuse_gradients_under_func(name: str, values: Iterable[Tensor]) -> None:
    """Plain autograd is left alone: programs count on its passing a gradient through unchanged."""
    passes_to_come = transform_order().count("R") - in_backward()
    if passes_to_come > 0 and is_recorded(list(inexact_among(values))):
        raise NotImplementedError(
            f"{name} would drop the gradient of its tensor. Detach the tensor, or use "
            "torch.distributed._functional_collectives"
        )
