"""Every derivative of a linear map, from the map and its transpose.

The cotangent of a cotangent is a tangent. So whichever convention a gradient follows across ranks,
the transpose of that gradient is the map itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._torch_internals import (
    LeanFunction,
    derivative_modes,
    forward_mode_active,
    transforms_active,
)
from ..._torch_internals.collectives import is_unallocated_zero
from ..._torch_internals.legacy_vmap import is_legacy_batched
from ..._torch_internals.subclasses import is_awaited

Tensors = tuple[Tensor, ...]


def is_forward_mode_on() -> bool:
    """Unlike the level, it is off inside a Function's `forward`."""
    return forward_mode_active() and derivative_modes()[1]


def is_beyond_autograd() -> bool:
    return transforms_active() or is_forward_mode_on()


def is_recorded(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def as_tuple(result: Any) -> Tensors:
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


@dataclass(frozen=True)
class Linear:
    """Both functions get tensors that no transform has wrapped."""

    forward: Callable[..., Tensors]
    transpose: Callable[..., Tensors]
    finish: Callable[[Tensor], Tensor] = lambda x: x  # for each settled result
    sends_zeros: bool = True  # for a missing cotangent, on which other ranks may wait
    is_settled: bool = False  # whether results must be complete, and no views

    def __call__(self, *tensors: Tensor) -> Tensors:
        if any(map(is_legacy_batched, tensors)):
            raise NotImplementedError(
                "a collective does not support is_grads_batched=True or vectorize=True in a higher "
                "derivative; use torch.func.vmap, jacrev or jacfwd"
            )
        linear = replace(self, is_settled=True) if is_beyond_autograd() else self
        return _Apply.apply(linear, *tensors)


def _settled(tensor: Tensor) -> Tensor:
    """A view would share the tangent of its base, and `wait` would drop a tangent."""
    complete: Any = tensor
    complete = complete.wait() if is_awaited(tensor) else complete
    return complete.clone() if is_unallocated_zero(complete) else complete.detach()


def _sample(tensor: Tensor, axis: int, index: int) -> Tensor:
    """torch 2.6 cannot `select` from a DTensor."""
    return tensor.narrow(axis, index, 1).squeeze(axis)


class _Apply(LeanFunction):
    @staticmethod
    def forward(linear: Linear, *tensors: Tensor) -> Tensors:
        if not linear.is_settled:
            return linear.forward(*tensors)
        return tuple([linear.finish(_settled(x)) for x in linear.forward(*map(_settled, tensors))])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.linear = inputs[0]
        ctx.set_materialize_grads(ctx.linear.sends_zeros)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        linear: Linear = ctx.linear
        if cotangents[0] is None:
            return None, None
        if not (torch.is_grad_enabled() or linear.is_settled or is_beyond_autograd()):
            return None, *linear.transpose(*cotangents)
        transposed = replace(linear, forward=linear.transpose, transpose=linear.forward)
        return None, *transposed(*cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Tensors:
        return ctx.linear(*tangents)

    @staticmethod
    def vmap(info: Any, in_dims: Any, linear: Linear, *tensors: Tensor) -> tuple[Tensors, Any]:
        mapped = list(zip(tensors, in_dims[1:], strict=True))
        samples = [
            linear(*[x if axis is None else _sample(x, axis, i) for x, axis in mapped])
            for i in range(info.batch_size)
        ]
        results = tuple(map(torch.stack, zip(*samples, strict=True)))
        return results, (0,) * len(results)


class Context:
    """Stands for autograd's, where a Function's `backward` needs no saved tensor or never runs."""

    def save_for_backward(self, *tensors: Tensor) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        pass


class Rules:
    """A linear Function without `setup_context`, as a function of the arguments at `positions`.

    Its own `forward` and `backward` do the work, so its results and conventions stay as they are.
    """

    def __init__(self, function: Any, arguments: Sequence[Any], positions: Sequence[int]) -> None:
        self._function, self._positions = function, positions
        self._constants = [None if i in positions else x for i, x in enumerate(arguments)]
        self._context: Context | None = None  # the primal's, which comes first

    def arguments(self, tensors: Tensors) -> list[Any]:
        arguments = self._constants.copy()
        for position, tensor in zip(self._positions, tensors, strict=True):
            arguments[position] = tensor
        return arguments

    def forward(self, *tensors: Tensor) -> Tensors:
        context = Context()
        self._context = self._context or context
        return as_tuple(self._function.forward(context, *self.arguments(tensors)))

    def transpose(self, *cotangents: Tensor) -> Tensors:
        gradients = self._function.backward(self._context, *cotangents)
        return tuple([gradients[position] for position in self._positions])
