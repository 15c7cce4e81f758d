"""Each way to nest forward and reverse mode, as a directional derivative of a scalar function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .subject import Values

Scalar = Callable[[Values], Tensor]

_FORWARD, _REVERSE, _AUTOGRAD = "jvp", "grad", "autograd.grad"
_MAPPED_REVERSE = "jacrev"  # runs the backward pass under vmap, which has other rules for it


class Composition(NamedTuple):
    modes: tuple[str, ...]  # outermost first
    is_mapped: bool = False

    def __str__(self) -> str:
        names = ("vmap",) * self.is_mapped + self.modes
        return "(".join([*names, "f"]) + ")" * len(names)

    @property
    def can_be_mapped(self) -> bool:
        return set(self.modes) <= {_FORWARD, _REVERSE}

    def of(self, function: Scalar, directions: Sequence[Values]) -> Scalar:
        """The innermost derivative takes the first direction."""
        for mode, direction in zip(reversed(self.modes), directions, strict=False):
            function = _along(mode, function, direction)
        return function


def compositions(order: int) -> list[Composition]:
    """Forward mode first, as the cheapest."""
    nestings = [*product((_FORWARD, _REVERSE), repeat=order), (_AUTOGRAD,) * order]
    if order == 2:
        nestings += [(_FORWARD, _MAPPED_REVERSE), (_REVERSE, _MAPPED_REVERSE)]
    return [Composition(modes) for modes in nestings]


def _along(mode: str, function: Scalar, direction: Values) -> Scalar:
    def forward(values: Values) -> Tensor:
        return torch.func.jvp(function, (list(values),), (list(direction),))[1]

    def reverse(values: Values) -> Tensor:
        transform: Any = torch.func.grad if mode == _REVERSE else torch.func.jacrev
        return _inner(transform(function)(list(values)), direction)

    def by_autograd(values: Values) -> Tensor:
        is_outermost = not values[0].requires_grad
        leaves = [x.detach().requires_grad_() for x in values] if is_outermost else values
        value = function(leaves)
        if not value.requires_grad:
            return torch.zeros_like(value)
        gradients = torch.autograd.grad(
            value, leaves, create_graph=not is_outermost, materialize_grads=True
        )
        return _inner([x.to_dense() for x in gradients], direction)

    return {_FORWARD: forward, _AUTOGRAD: by_autograd}.get(mode, reverse)


def _inner(first: Values, second: Values) -> Tensor:
    products = [torch.dot(x.flatten(), y.flatten()) for x, y in zip(first, second, strict=True)]
    return torch.stack([x.to(products[0].device) for x in products]).sum()
