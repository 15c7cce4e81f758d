"""The autograd Functions. docs/function.md sets them beside flash-attn's old-style one.

Each takes a Header, then the tensors that it names: q, k, v and whichever others the pass has.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._exact.alarm import warn_in_backward, warn_in_mapped_backward
from .._problem import (
    AUXILIARY,
    Header,
    Outputs,
    Problem,
    Results,
    Saved,
    Slot,
    flatten,
    in_order_of,
    term_name,
    with_tokens_first,
)
from .._torch_internals import (
    LeanFunction,
    backward_will_reach,
    below_autograd,
    dispatch_is_idle,
    has_values,
    is_unobserved,
    plain_tensor_ops,
    transforms_active,
)
from .._torch_internals.legacy_vmap import is_legacy_batched
from .batching import Mapped, legacy_vmap_rule, vmap_rule
from .fusion import Fusion
from .kernels import run_kernel, uncompiled
from .operators import call_operator
from .rules import jvp_problem, vjp

Gradients = tuple[Tensor | None, ...]
_AFTER_QKV = slice(3, None)  # of a pass's tensors
# What a backward pass through each kind of pass amounts to. Through any other, it is third or more.
_ORDER_OF_BACKWARD = {"tangent": "RF", "backward": "RR"}

# Compiled autograd traces `backward`, which Dynamo 2.6 miscompiles. We checked from 2.13 on.
_DYNAMO_TRACES_RULES = torch.__version__ >= "2.13"


class FlashAttnFunc(LeanFunction):
    """Attention: (out, lse), then any auxiliary outputs, which are rng_state and S_dmask."""

    @staticmethod
    def forward(header: Header, *tensors: Tensor) -> Sequence[Tensor]:
        # No ctx here: torch.func calls this once, on plain tensors, beneath all of its transforms.
        return _below_autograd(header, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        # Runs once for each transform. So whatever backward needs must be an input or an output.
        header, *tensors = inputs
        out, lse, *auxiliary = output
        if auxiliary:
            ctx.mark_non_differentiable(*auxiliary)
        ctx.set_materialize_grads(False)
        ctx.header = header
        rng_state = auxiliary[0] if header.options.kernel_dropout else None
        ctx.save_for_backward(*tensors, out, lse, rng_state)
        ctx.save_for_forward(*tensors, out, lse)
        header.contexts.append(weakref.ref(ctx))

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> Gradients:
        if not _DYNAMO_TRACES_RULES and is_dynamo_compiling():
            return uncompiled(FlashAttnFunc.backward, ctx, dout, dlse)
        needs = frozenset([slot.name for slot in _wanted(ctx)])
        gradients = {}
        if needs and (dout is not None or dlse is not None):
            *tensors, out, lse, rng_state = ctx.saved_tensors
            backward_pass = ctx.header.problem(tensors)._replace(
                saved=Saved(out=out, lse=lse, rng_state=rng_state),
                cotangents=(Outputs(out=dout, lse=dlse),),
                needs=needs,
                return_dmask=False,
            )
            if not is_dynamo_compiling() and transforms_active():
                warn_in_mapped_backward(ctx)
            gradients = run_pass(backward_pass)
        return None, *[gradients.get(slot.name) for slot in ctx.header.slots]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Gradients:
        # An outer forward-mode level sees only Functions here, not tensor ops, so the results
        # must leave untouched.
        *tensors, out, lse = ctx.saved_tensors
        problem = ctx.header.problem(tensors)
        problem = problem._replace(saved=Saved(out=out, lse=lse), return_dmask=False)
        tout, tlse = _apply_jvp(ctx.header, problem, tangents)
        return tout, tlse, *[None for name in ctx.header.results if name in AUXILIARY]

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], header: Header, *tensors: Tensor) -> Mapped:
        return vmap_rule(apply_function, info.batch_size, in_dims[1:], header, tensors)


class FlashAttnDerivative(LeanFunction):
    """Any derivative of attention: of (out, lse) in some directions, or of the input gradients.

    A kernel takes only plain tensors, so FlashAttnFunc's rules apply this rather than call one.
    Its own rules apply it again, which gives every order.
    """

    @staticmethod
    def forward(header: Header, *tensors: Tensor) -> Sequence[Tensor]:
        return _below_autograd(header, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        header, *tensors = inputs
        if not header.returns_gradients and 0 in header.earlier_terms:  # it gives out and lse too
            tensors += [
                output[header.results.index(term_name(name, 0))] for name in Outputs._fields
            ]
            header.contexts.append(weakref.ref(ctx))
        ctx.header = header
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        if not _DYNAMO_TRACES_RULES and is_dynamo_compiling():
            return _zeros_for_none(ctx, uncompiled(FlashAttnDerivative.backward, ctx, *cotangents))
        header: Header = ctx.header
        pairs = zip(header.results, cotangents, strict=True)
        given = {name: cotangent for name, cotangent in pairs if cotangent is not None}
        gradients = {}
        if given:
            problem, wanted = _saved_problem(ctx), _wanted(ctx)
            if not torch.compiler.is_compiling():
                warn_in_backward(_ORDER_OF_BACKWARD.get(header.kind, "RRR"), ctx)
            gradients = vjp(run_pass, problem, given, wanted)
        returned = None, *[gradients.get(slot) for slot in header.slots]
        return _zeros_for_none(ctx, returned) if is_dynamo_compiling() else returned

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Gradients:
        return tuple(_apply_jvp(ctx.header, _saved_problem(ctx), tangents))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], header: Header, *tensors: Tensor) -> Mapped:
        return vmap_rule(apply_function, info.batch_size, in_dims[1:], header, tensors)


def run_pass(problem: Problem) -> Results:
    """Run any pass so that its results can be differentiated and mapped again."""
    if is_dynamo_compiling():  # compiled autograd traces the rules
        return in_order_of(problem, call_operator(with_tokens_first(problem)))
    if is_unobserved(problem.tensors()):
        return run_kernel(problem)
    header, tensors = flatten(problem)
    return dict(zip(header.results, apply_function(header, tensors), strict=True))


def apply_function(header: Header, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if any(map(is_legacy_batched, tensors)):  # a Function would lose its graph on these
        return legacy_vmap_rule(apply_function, header, tensors)
    function = FlashAttnFunc if header.kind == "forward" else FlashAttnDerivative
    try:
        header.fusion = header.fusion or Fusion.if_it_pays(header, tensors)
        return function.apply(header, *tensors)
    except BaseException:
        # A checkpoint's rerun ends so. torch then keeps what was to be saved, and a saved output
        # would keep its own node alive for good.
        for reference in header.contexts:
            if (ctx := reference()) is not None:
                ctx.save_for_backward()
                ctx.save_for_forward()
        raise
    finally:
        header.fusion = None  # the contexts keep the header


def _apply_jvp(
    header: Header, problem: Problem, tangents: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    derivative, tensors = flatten(jvp_problem(problem, header.problem(tangents)))
    derivative.fusion = header.fusion
    return apply_function(derivative, tensors)


def _below_autograd(header: Header, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if is_dynamo_compiling():
        return uncompiled(_below_autograd, header, tensors)
    problem = header.problem(tensors)
    results = (
        _run_plain(problem) if header.fusion is None else header.fusion.run(problem, _run_plain)
    )
    return tuple(results.values())


def _run_plain(problem: Problem) -> Results:
    """Tracers, profilers, dispatch modes and subclasses see the pass as an operator."""
    tensors = problem.tensors()
    if dispatch_is_idle(tensors) or (not below_autograd and all(map(has_values, tensors))):
        return run_kernel(problem)
    with below_autograd():
        results = call_operator(with_tokens_first(problem))
    with plain_tensor_ops(problem.q):
        return in_order_of(problem, results)


def _saved_problem(ctx: Any) -> Problem:
    """That of a FlashAttnDerivative, with any out and lse of its own as the saved ones."""
    tensors, operands = ctx.saved_tensors, len(ctx.header.slots)
    problem: Problem = ctx.header.problem(tensors[:operands])
    return problem._replace(saved=Saved(*tensors[operands:])) if tensors[operands:] else problem


def _zeros_for_none(ctx: Any, gradients: Gradients) -> Gradients:
    """Compiled autograd adds up the gradients of all inputs that require one, None or not."""
    operands = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], gradients[1:], strict=False)
    return None, *[torch.zeros_like(x) if needed and g is None else g for x, needed, g in operands]


def _wanted(ctx: Any) -> list[Slot]:
    """The operands whose gradients this backward pass will use."""
    slots, needs = ctx.header.slots, ctx.needs_input_grad[1:]
    # An unused gradient can cost a whole pass, or for a mask the fused kernels. Those of q, k and v
    # in a first backward pass cost less than asking the engine does.
    if ctx.header.kind == "forward" and not any(needs[_AFTER_QKV]):
        return [slot for slot, is_needed in zip(slots, needs, strict=True) if is_needed]
    asked = [i for i, slot in enumerate(slots) if needs[i] and slot.part != "saved"]
    if is_dynamo_compiling():
        return [slots[i] for i in asked]
    return [slots[i] for i in asked if backward_will_reach(ctx.next_functions[i][0])]
