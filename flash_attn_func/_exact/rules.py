"""Autograd gives no notice that a backward pass will be differentiated, so these choose late.

The value and the gradient are torch's own, to the bit. Derivatives of that gradient come from the
formula. Neither Function has a `jvp`, since forward mode goes straight to the formula.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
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
    version,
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
        operands = tensors[len(output) :]
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        ctx.versions = None if ctx.call.layer.misleads else list(map(version, operands))
        ctx.dtypes = [y.dtype for y in output]

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        wanted = ctx.needs_input_grad[1 + len(given) :]
        to_torchs_node = None, *given, *[None] * len(wanted)
        present = tuple([x for x in given if x is not None])
        # Dynamo traces this for compiled autograd.
        if not present or torch.compiler.is_dynamo_compiling() or is_last_derivative(present):
            return to_torchs_node
        has_tangent = _has_tangent(present)
        if not (torch.is_grad_enabled() or has_tangent) or (operands := _unedited(ctx)) is None:
            return to_torchs_node
        gradient = _Gradient(call, ctx.dtypes, [x is not None for x in given], wanted)
        tensors = *present, *operands
        # A Function would lose its graph on the tensors of `is_grads_batched`.
        if has_tangent or not call.layer.is_sound_in("R") or any(map(is_legacy_batched, tensors)):
            gradients = gradient.written_out(*tensors)
        else:
            gradients = FusedGradient.apply(gradient, *tensors)
        return None, *[None] * len(given), *_spread(gradients, wanted)


def _unedited(ctx: Any) -> Tensors | None:
    """The operands, or None if one has been edited in place and torch's node can do without it.

    torch allows that edit where its operator does not keep the operand.
    """
    if ctx.versions is None:
        return ctx.saved_tensors
    try:
        operands = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return None
    # Under a checkpoint, autograd does not compare the versions itself.
    pairs = zip(map(version, operands), ctx.versions, strict=True)
    return None if any(isinstance(now, int) and now > then for now, then in pairs) else operands


@dataclass(frozen=True)
class _Gradient:
    """A call's gradient, as a function of the cotangents that it has and then of its operands."""

    call: Call
    dtypes: Sequence[torch.dtype]  # of the results
    given: Sequence[bool]  # for each result
    wanted: Sequence[bool]  # for each operand

    def fused(self, *tensors: Tensor) -> Tensors:
        return self._of(self.call.fused, tensors)

    def written_out(self, *tensors: Tensor) -> Tensors:
        return self._of(partial(self.call.written_out, self.dtypes), tensors)

    def _of(self, layer: Callable[..., Tensors], tensors: Tensors) -> Tensors:
        def used_results(*operands: Tensor) -> Tensors:
            return tuple(compress(layer(*operands), self.given))

        count = sum(self.given)
        return _pullback(used_results, tensors[count:], self.wanted, tensors[:count])


class FusedGradient(LeanFunction):
    """Takes the cotangents and then the operands, and returns the gradients that are wanted."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: _Gradient, *tensors: Tensor) -> Tensors:
        with torch.enable_grad():  # as in the pass that asks, for torch's kernel may depend on it
            return tuple([x.detach() for x in gradient.fused(*[x.detach() for x in tensors])])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.gradient, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)  # autograd's zeros are plain, even for a DTensor

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted, tensors = ctx.needs_input_grad[1:], ctx.saved_tensors

        def used_gradients(*tensors: Tensor) -> Tensors:
            return tuple(
                compress(ctx.gradient.written_out(*tensors), [x is not None for x in given])
            )

        if not (cotangents := [x for x in given if x is not None]):
            return None, *[None] * len(wanted)
        gradients = _pullback(used_gradients, tensors, wanted, cotangents)
        return None, *_spread(gradients, wanted)


def _has_tangent(cotangents: Tensors) -> bool:
    if set(transform_order()) - {"R"}:
        return True
    return any(is_dual(x) for x in cotangents if not is_legacy_batched(x))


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

    chosen = list(compress(primals, wanted))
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
