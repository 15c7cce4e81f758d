"""The autograd Functions. docs/function.md sets them beside flash-attn's old-style one.

Each takes a Header, then the tensors that it names: q, k, v and whichever others the pass has.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import call_operator, compute
from .._problem import Header, Inputs, Outputs, Problem, Results, Saved, Slot, flatten, grouped
from .._torch_internals import apply, backward_will_reach, forward_mode_active, transforms_active
from .._torch_internals.legacy_vmap import is_legacy_batched
from .batching import Mapped, legacy_vmap_rule, vmap_rule
from .rules import jvp_problem, pullback_vjp, pushforward_vjp

Gradients = tuple[Tensor | None, ...]


class FlashAttnFunc(torch.autograd.Function):
    """Attention: (out, lse), then any auxiliary outputs, which are rng_state and S_dmask."""

    @staticmethod
    def forward(header: Header, *tensors: Tensor) -> Sequence[Tensor]:
        # No ctx here: torch.func calls this once, on plain tensors, beneath all of its transforms.
        return compute(header, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        # Runs once for each transform. So whatever backward needs must be an input or an output.
        header, *tensors = inputs
        out, lse, *auxiliary = output
        ctx.mark_non_differentiable(*auxiliary)
        ctx.set_materialize_grads(False)
        ctx.header = header
        rng_state = auxiliary[0] if header.options.kernel_dropout else None
        ctx.save_for_backward(*tensors, out, lse, rng_state)
        if forward_mode_active():
            # torch holds these directly, and keeps them if the call ends in an exception, as a
            # checkpoint's rerun does. An output would then keep its own node alive for good.
            ctx.save_for_forward(*tensors, out.detach(), lse.detach(), rng_state)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> Gradients:
        needs = frozenset([name for _, _, name in _wanted(ctx)])
        gradients = {}
        if needs and (dout is not None or dlse is not None):
            problem = _saved_forward_pass(ctx)
            cotangents = (Outputs(out=dout, lse=dlse),)
            gradients = run_derivative(problem._replace(cotangents=cotangents, needs=needs))
        return None, *[gradients.get(name) for _, _, name in ctx.header.slots]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Gradients:
        # An outer forward-mode level sees only Functions here, not tensor ops, so the results
        # must leave untouched.
        results = run_pass(jvp_problem(_saved_forward_pass(ctx), ctx.header.problem(tangents)))
        return tuple([results.get(name) for name in ctx.header.results])

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], header: Header, *tensors: Tensor) -> Mapped:
        return vmap_rule(apply_function, info.batch_size, in_dims[1:], header, tensors)


class FlashAttnDerivative(torch.autograd.Function):
    """Any derivative of attention: of (out, lse) in some directions, or of the input gradients.

    A kernel takes only plain tensors, so FlashAttnFunc's rules apply this rather than call one.
    Its own rules apply it again, which gives every order.
    """

    @staticmethod
    def forward(header: Header, *tensors: Tensor) -> Sequence[Tensor]:
        return compute(header, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        ctx.header, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        if forward_mode_active():
            ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        header: Header = ctx.header
        pairs = zip(header.results, cotangents, strict=True)
        given = {name: cotangent for name, cotangent in pairs if cotangent is not None}
        gradients = {}
        if given:
            problem, wanted = header.problem(ctx.saved_tensors), _wanted(ctx)
            if header.returns_gradients:
                gradients = pullback_vjp(run_derivative, problem, grouped(Inputs, given), wanted)
            else:
                gradients = pushforward_vjp(run_derivative, problem, Outputs(**given), wanted)
        return None, *[gradients.get(slot) for slot in header.slots]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Gradients:
        header: Header = ctx.header
        results = run_pass(jvp_problem(header.problem(ctx.saved_tensors), header.problem(tangents)))
        return tuple([results[name] for name in header.results])

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], header: Header, *tensors: Tensor) -> Mapped:
        return vmap_rule(apply_function, info.batch_size, in_dims[1:], header, tensors)


# Function.apply inspects this signature on every call unless it is stored.
for _forward in (FlashAttnFunc.forward, FlashAttnDerivative.forward):
    vars(_forward)["__signature__"] = inspect.signature(_forward)


def apply_function(header: Header, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run any pass so that its results can be differentiated and mapped again."""
    if any(map(is_legacy_batched, tensors)):  # a Function would lose its graph on these
        return legacy_vmap_rule(apply_function, header, tensors)
    function = FlashAttnFunc if header.kind == "forward" else FlashAttnDerivative
    return apply(function, header, tensors)


def run_pass(problem: Problem) -> Results:
    header, tensors = flatten(problem)
    return dict(zip(header.results, apply_function(header, tensors), strict=True))


def run_derivative(problem: Problem) -> Results:
    """`run_pass` for a backward rule, whose results as a rule are not differentiated again."""
    header, tensors = flatten(problem)
    if torch.compiler.is_dynamo_compiling():  # compiled autograd traces the rule
        results = call_operator(header, tensors)
    elif (
        torch.is_grad_enabled()
        or transforms_active()
        or forward_mode_active()
        or any(map(is_legacy_batched, tensors))
    ):
        results = apply_function(header, tensors)
    else:
        results = compute(header, tensors)
    return dict(zip(header.results, results, strict=True))


def _saved_forward_pass(ctx: Any) -> Problem:
    *tensors, out, lse, rng_state = ctx.saved_tensors
    problem: Problem = ctx.header.problem(tensors)
    return problem._replace(saved=Saved(out, lse, rng_state=rng_state), return_dmask=False)


def _wanted(ctx: Any) -> list[Slot]:
    """The operands whose gradients this backward pass will use. Each other one would cost a
    product at least, and that of a mask the fused kernels."""
    wanted = []
    for index, slot in enumerate(ctx.header.slots):
        part, _, _ = slot
        if (
            part != "saved"
            and ctx.needs_input_grad[1 + index]
            and (
                torch.compiler.is_dynamo_compiling()
                or backward_will_reach(ctx.next_functions[index][0])
            )
        ):
            wanted.append(slot)
    return wanted
