"""Refuses the third derivative of a norm that was left to torch under a lone `torch.func.grad`.

Only calls of `torch.autograd.grad` inside the function can ask for one, and nothing announces them.
Preparing every norm for that would slow all per-sample gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

Gradients = Sequence[Tensor | None]


def refuse_third_derivative(result: Tensor) -> None:
    node: Any = result.grad_fn
    while node is not None and "Norm" not in node.name():  # instance_norm ends in a view
        node = node.next_functions[0][0] if node.next_functions else None
    if node is not None:
        node.register_hook(_after_first)


def _after_first(gradients: Gradients, _: Gradients) -> None:
    for node in {x.grad_fn for x in gradients if x is not None and x.grad_fn is not None}:
        node.register_hook(_after_second)


def _after_second(gradients: Gradients, _: Gradients) -> None:
    for gradient in gradients:
        if gradient is not None and gradient.grad_fn is not None:
            gradient.grad_fn.register_prehook(_refuse)


def _refuse(_: Gradients) -> NoReturn:
    raise NotImplementedError(
        "a norm's third derivative would be wrong when torch.autograd.grad is nested in "
        "torch.func.grad; take all three with torch.func, or all with torch.autograd.grad"
    )
