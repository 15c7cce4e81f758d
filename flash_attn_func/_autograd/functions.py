"""The autograd Functions. Each takes a Header and the tensors of a flattened Problem."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from .._ops import call_operator
from .._problem import Inputs, Outputs, Problem, Saved, Tensors, all_zero
from .._torch_internals import (
    any_legacy_batched,
    apply,
    backward_will_reach,
    below_autograd,
    forward_mode_active,
    save_for_both_modes,
    transforms_active,
)
from .batching import Mapped, vmap_rule
from .flat import INPUTS, INPUTS_START, MASK, SAVED_START, Header, flatten
from .rules import jvp_problem, pullback_vjp, pushforward_vjp

_NO_GRADIENT_BEFORE_INPUTS = (None,) * (1 + INPUTS_START)


def run_pass(problem: Problem) -> Tensors:
    """Run any pass so that its result can be differentiated and mapped again."""
    tensors = flatten(problem)
    if any_legacy_batched(tensors):
        # A Function would lose its graph here. The operator is looped, and applies it per sample.
        return call_operator(problem)
    function = Pullback if problem.cotangents else Pushforward if problem.inputs[1:] else Forward
    return apply(function, Header(problem), tensors)


def _wanted(ctx: Any, tensors: Tensors) -> list[bool]:
    """`needs_input_grad`, less the gradients that this backward pass would throw away."""
    edges = iter(ctx.next_functions)
    nodes = [None if tensor is None else next(edges)[0] for tensor in tensors]
    return [
        need and position >= INPUTS_START and backward_will_reach(node)
        for position, (need, node) in enumerate(zip(ctx.needs_input_grad[1:], nodes, strict=True))
    ]


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(*args: Any) -> Tensors:
        with below_autograd():
            return call_operator(args[0].problem(args[1:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        _save(ctx, inputs[0], inputs[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensors:
        # An outer forward-mode level sees only Functions here, not tensor ops, so the result
        # must leave untouched.
        problem = ctx.header.problem(ctx.saved_tensors)
        return run_pass(jvp_problem(problem, ctx.header.problem(tangents[1:])))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> Mapped:
        return vmap_rule(run_pass, info.batch_size, in_dims[1:], args[0], args[1:])


# Function.apply inspects this signature on every call unless it is stored.
_Pass.forward.__signature__ = inspect.signature(_Pass.forward)  # type: ignore[attr-defined]


def _save(ctx: Any, header: Header, tensors: Tensors) -> None:
    ctx.header = header
    ctx.set_materialize_grads(False)
    save_for_both_modes(ctx, tensors)


class Forward(_Pass):
    """(out, lse), and with some kinds of dropout the non-differentiable (rng_state, S_dmask)."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        out, lse, *auxiliary = output
        ctx.auxiliary_outputs = len(auxiliary)
        if auxiliary:
            ctx.mark_non_differentiable(*auxiliary)
        rng_state = auxiliary[0] if inputs[0].options.kernel_dropout else None
        saved = Saved(out, lse, None, None, rng_state)
        _save(ctx, inputs[0], inputs[1 : 1 + SAVED_START] + saved + inputs[1 + INPUTS_START :])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensors:
        return *_Pass.jvp(ctx, *tangents), *[None] * ctx.auxiliary_outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Tensors:
        cotangent = Outputs(*cotangents[:2])
        if cotangent.out is None and cotangent.lse is None:
            return _NO_GRADIENT_BEFORE_INPUTS + Inputs()
        tensors = ctx.saved_tensors
        needs = ctx.needs_input_grad[-INPUTS:]
        if any(needs[MASK:]):  # these cost the fused kernels, so make sure that they are used
            as_given = tensors[:SAVED_START] + Saved() + tensors[INPUTS_START:]
            needs = tuple(_wanted(ctx, as_given)[-INPUTS:])
        inputs, layout, options, saved, *_ = ctx.header.problem(tensors)
        problem = Problem(inputs, layout, options, saved, (cotangent,), needs)
        if torch.is_grad_enabled() or transforms_active() or forward_mode_active():
            return *_NO_GRADIENT_BEFORE_INPUTS, *run_pass(problem)
        with below_autograd():
            return *_NO_GRADIENT_BEFORE_INPUTS, *call_operator(problem)


class Pushforward(_Pass):
    """A derivative of (out, lse) of any order; the first is the tangent."""

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Tensors:
        return _backward(ctx, pushforward_vjp, Outputs(*cotangents))


class Pullback(_Pass):
    """The input gradients, or a derivative of them of any order; the first is the curvature."""

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Tensors:
        return _backward(ctx, pullback_vjp, Inputs(*cotangents))


def _backward(ctx: Any, rule: Any, cotangent: Inputs | Outputs) -> Tensors:
    if all_zero(cotangent):
        return (None,) * len(ctx.needs_input_grad)
    tensors = ctx.saved_tensors
    problem, wanted = ctx.header.problem(tensors), ctx.header.problem(_wanted(ctx, tensors))
    return *_NO_GRADIENT_BEFORE_INPUTS, *rule(run_pass, problem, cotangent, wanted)
