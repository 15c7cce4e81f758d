"""Autograd gives no notice that a backward pass will be differentiated, so these choose late.

The value and the gradient are torch's own, to the bit. Derivatives of that gradient come from the
formula. Neither Function has a `jvp`, since forward mode goes straight to the formula.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import (
    LeanFunction,
    is_dual,
    is_last_derivative,
    is_transformed,
    transform_order,
    transforms_active,
)
from .._torch_internals.interception import without_function_modes
from .._torch_internals.legacy_vmap import is_legacy_batched
from .._torch_internals.tracers import is_tracing
from .call import Call

Tensors = tuple[Tensor, ...]


class FusedLayer(LeanFunction):
    """Takes the results of torch's operator and then its operands, and returns those results.

    A last backward pass goes on into the operator's own node. Any other goes round it.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> Tensors:
        # Not views, which could not be edited in place. A graph must not record a `detach`.
        alias = Tensor.clone if is_tracing() else Tensor.detach
        return tuple(map(alias, tensors[: call.layer.results]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.call, *tensors = inputs
        ctx.save_for_backward(*tensors[len(output) :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        wanted = ctx.needs_input_grad[1 + len(cotangents) :]
        # Dynamo traces this for compiled autograd.
        is_last = torch.compiler.is_dynamo_compiling() or is_last_derivative(cotangents)
        has_tangent = not is_last and _has_tangent(cotangents)
        if not (torch.is_grad_enabled() or has_tangent):
            return None, *cotangents, *[None] * len(wanted)
        tensors = *cotangents, *ctx.saved_tensors
        # A Function would lose its graph on the tensors of `is_grads_batched`.
        if has_tangent or not call.layer.is_sound_in("R") or any(map(is_legacy_batched, tensors)):
            gradients = _written_out_gradient(call, wanted, *tensors)
        else:
            gradients = FusedGradient.apply(_Gradient(call, wanted), *tensors)
        return None, *[None] * len(cotangents), *_spread(gradients, wanted)


class _Gradient:
    """Which gradients of which call. torch.func would take a tuple apart."""

    def __init__(self, call: Call, wanted: Sequence[bool]) -> None:
        self.call, self.wanted = call, wanted


class FusedGradient(LeanFunction):
    """Takes the cotangents and then the operands, and returns the gradients that are wanted."""

    generate_vmap_rule = True

    @staticmethod
    def forward(of: _Gradient, *tensors: Tensor) -> Tensors:
        count = of.call.layer.results
        tensors = tuple([x.detach() for x in tensors])
        with torch.enable_grad():  # as in the pass that asks, for some formulas depend on it
            gradients = _pullback(of.call.fused, tensors[count:], of.wanted, tensors[:count])
        return tuple([x.detach() for x in gradients])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.of, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        gradient = partial(_written_out_gradient, ctx.of.call, ctx.of.wanted)
        wanted = ctx.needs_input_grad[1:]
        return None, *_spread(_pullback(gradient, ctx.saved_tensors, wanted, cotangents), wanted)


def _has_tangent(cotangents: Tensors) -> bool:
    if set(transform_order()) - {"R"}:
        return True
    return any(is_dual(x) for x in cotangents if not is_legacy_batched(x))


def _written_out_gradient(call: Call, wanted: Sequence[bool], *tensors: Tensor) -> Tensors:
    cotangents, operands = tensors[: call.layer.results], tensors[call.layer.results :]
    formula = partial(call.written_out, [x.dtype for x in cotangents])
    return _pullback(formula, operands, wanted, cotangents)


def _pullback(
    function: Callable[..., Tensors],
    primals: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Sequence[Tensor],
) -> Tensors:
    """The gradients in the wanted primals, which can be differentiated if grad mode is on."""

    def of_wanted(*chosen: Tensor) -> Tensors:
        pairs = zip(_spread(chosen, wanted), primals, strict=True)
        with without_function_modes():  # a block's would bring the layer here again
            return function(*[constant if x is None else x for x, constant in pairs])

    chosen = [x for x, is_wanted in zip(primals, wanted, strict=True) if is_wanted]
    if transforms_active() or any(map(is_transformed, primals)):
        # The view drops the wrapper of a transform that has ended.
        return torch.func.vjp(of_wanted, *[x.view_as(x) for x in chosen])[1](tuple(cotangents))
    # torch.func would refuse to run under saved-tensor hooks.
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # A new view has no other use, so no other path adds to its gradient.
        points = [x.view_as(x).requires_grad_() for x in chosen]
        pairs = [(y, g) for y, g in zip(of_wanted(*points), cotangents, strict=True) if y.grad_fn]
        if not pairs:
            return tuple(map(torch.zeros_like, chosen))
        results, weights = zip(*pairs, strict=True)
        return torch.autograd.grad(
            results, points, weights, create_graph=is_recorded, materialize_grads=True
        )


def _spread(values: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(values)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]
