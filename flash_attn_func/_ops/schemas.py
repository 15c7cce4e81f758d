"""The operators' schemas, and the translation between a Problem and their arguments.

Saved `torch.export` programs name these operators, so a schema may only gain trailing arguments
with defaults. The arguments that all of them share come last for that reason.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._problem import Inputs, Layout, Options, Outputs, Problem, Saved, Tensors

LIBRARY = torch.library.Library("flash_attn_func", "DEF")

# In the order of Inputs, Layout and Options.
_SHARED = (
    "Tensor q, Tensor k, Tensor v, Tensor? attn_mask, Tensor? alibi_slopes, "
    "Tensor? q_segment_ids, Tensor? kv_segment_ids, Tensor? q_offsets, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? dropout_seeds, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, SymInt? q_offset, "
    "SymInt window_left, SymInt window_right, float? softmax_scale, float softcap, "
    "float dropout_p, bool kernel_dropout, bool deterministic, str? backend"
)
_SAVED = "Tensor out, Tensor lse"
_COTANGENTS = "Tensor? dout, Tensor? dlse"
_TANGENTS = "Tensor? tq, Tensor? tk, Tensor? tv, Tensor? tmask, Tensor? tslopes"
# The legacy vmap refuses tensor lists, so a jet's non-zero terms travel stacked.
_JET = f"{_TANGENTS}, int[] input_terms"
_OUTPUTS = "(Tensor, Tensor)"
_GRADIENTS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"  # undefined where not needed


class Operator(NamedTuple):
    overload: Any
    own_arguments: int
    encode: Callable[[Problem], tuple[Any, ...]]
    decode: Callable[..., Problem]

    def problem(self, args: Sequence[Any]) -> Problem:
        n = self.own_arguments
        return self.decode(
            Inputs(*args[n : n + 5]),
            Layout(*args[n + 5 : n + 11]),
            Options(*args[n + 11 :]),
            *args[:n],
        )


OPERATORS: dict[str, Operator] = {}


def _operator(
    name: str,
    own: str,
    returns: str,
    encode: Callable[[Problem], tuple[Any, ...]],
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[[Callable[..., Problem]], None]:
    def define(decode: Callable[..., Problem]) -> None:
        arguments = f"{own}, {_SHARED}" if own else _SHARED
        tagged = (torch.Tag.pt2_compliant_tag, *tags)
        LIBRARY.define(f"{name}({arguments}) -> {returns}", tags=tagged)
        overload = getattr(torch.ops.flash_attn_func, name).default
        OPERATORS[name] = Operator(overload, own.count(",") + bool(own), encode, decode)

    return define


def call_operator(problem: Problem) -> Tensors:
    name: str = problem.kind
    if name == "higher":
        name = "higher_pullback" if problem.cotangents else "higher_pushforward"
    elif name == "forward" and (problem.options.kernel_dropout or problem.return_dmask):
        name = "dropout_forward"
    overload, _, encode, _ = OPERATORS[name]
    return overload(*encode(problem), *problem.inputs[0], *problem.layout, *problem.options)


def _stack_terms(terms: Sequence[Tensors]) -> tuple[Any, ...]:
    """One stacked tensor for each field, then for each term a bit for each field it has."""
    fields = [[t for t in field if t is not None] for field in zip(*terms, strict=True)]
    bits = [sum((t is not None) << i for i, t in enumerate(term)) for term in terms]
    return *(torch.stack(field) if field else None for field in fields), bits


def _unstack_terms(stacks: Sequence[Tensor | None], bits: Sequence[int]) -> list[list[Any]]:
    fields = [iter(() if stack is None else stack.unbind()) for stack in stacks]
    return [[next(f) if term >> i & 1 else None for i, f in enumerate(fields)] for term in bits]


@_operator("forward", "", _OUTPUTS, lambda p: ())
def _(x: Inputs, layout: Layout, options: Options) -> Problem:
    return Problem((x,), layout, options)


# Also returns rng_state and S_dmask. The tag makes compilers restore the generator to recompute it.
@_operator(
    "dropout_forward",
    "bool return_dmask",
    "(Tensor, Tensor, Tensor, Tensor)",
    lambda p: (p.return_dmask,),
    tags=(torch.Tag.nondeterministic_seeded,),
)
def _(x: Inputs, layout: Layout, options: Options, return_dmask: bool) -> Problem:
    return Problem((x,), layout, options, return_dmask=return_dmask)


@_operator(
    "backward",
    f"{_SAVED}, Tensor? rng_state, {_COTANGENTS}, bool[] needs",
    _GRADIENTS,
    lambda p: (p.saved.out, p.saved.lse, p.saved.rng_state, *p.cotangents[0], p.needs),
)
def _(x: Inputs, layout: Layout, options: Options, *own: Any) -> Problem:
    out, lse, rng_state, dout, dlse, needs = own
    saved = Saved(out, lse, None, None, rng_state)
    return Problem((x,), layout, options, saved, (Outputs(dout, dlse),), tuple(needs))


@_operator("tangent", f"{_SAVED}, {_TANGENTS}", _OUTPUTS, lambda p: (*p.saved[:2], *p.inputs[1]))
def _(x: Inputs, layout: Layout, options: Options, *own: Any) -> Problem:
    return Problem((x, Inputs(*own[2:])), layout, options, Saved(*own[:2]))


@_operator(
    "curvature",
    f"{_SAVED}, Tensor? tout, Tensor? tlse, {_TANGENTS}, {_COTANGENTS}, "
    "Tensor? tdout, Tensor? tdlse, bool[] needs",
    _GRADIENTS,
    lambda p: (*p.saved[:4], *p.inputs[1], *p.cotangents[0], *p.cotangents[1], p.needs),
)
def _(x: Inputs, layout: Layout, options: Options, *own: Any) -> Problem:
    cotangents = Outputs(*own[9:11]), Outputs(*own[11:13])
    inputs = x, Inputs(*own[4:9])
    return Problem(inputs, layout, options, Saved(*own[:4]), cotangents, tuple(own[13]))


@_operator(
    "higher_pushforward",
    f"{_SAVED}, {_JET}",
    _OUTPUTS,
    lambda p: (*p.saved[:2], *_stack_terms(p.inputs[1:])),
)
def _(x: Inputs, layout: Layout, options: Options, *own: Any) -> Problem:
    inputs = x, *map(Inputs._make, _unstack_terms(own[2:7], own[7]))
    return Problem(inputs, layout, options, Saved(*own[:2]))


@_operator(
    "higher_pullback",
    f"{_SAVED}, {_JET}, {_COTANGENTS}, int[] cotangent_terms, bool[] needs",
    _GRADIENTS,
    lambda p: (*p.saved[:2], *_stack_terms(p.inputs[1:]), *_stack_terms(p.cotangents), p.needs),
)
def _(x: Inputs, layout: Layout, options: Options, *own: Any) -> Problem:
    inputs = x, *map(Inputs._make, _unstack_terms(own[2:7], own[7]))
    cotangents = tuple(map(Outputs._make, _unstack_terms(own[8:10], own[10])))
    return Problem(inputs, layout, options, Saved(*own[:2]), cotangents, tuple(own[11]))
