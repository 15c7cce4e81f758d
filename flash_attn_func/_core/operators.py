"""The operators, which are how tracers, profilers and dispatch modes see a pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, get_type_hints

import torch

from .._problem import Header, Options, Problem, Results, Slot, flatten

LIBRARY = torch.library.Library("flash_attn_func", "DEF")

_SCHEMA_TYPES: dict[object, str] = {
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str | None: "str?",
    tuple[float, ...]: "float[]",
    tuple[int, ...]: "SymInt[]",
}
_OPTIONS = ", ".join(
    f"{_SCHEMA_TYPES[hint]} {name}={Options._field_defaults[name]}".replace("()", "[]")
    for name, hint in get_type_hints(Options).items()
)
# `slots` names the operands, as in "inputs.0.q inputs.1.q", and `results` what is returned.
_PASS = f"Tensor[] operands, str slots, int terms, str results, {_OPTIONS}"

_COMPLIANT = torch.Tag.pt2_compliant_tag
LIBRARY.define(f"any_pass({_PASS}) -> Tensor[]", tags=(_COMPLIANT,))
# The same, for a vendor's kernel that draws a dropout mask. The tag makes a compiler restore the
# generator before it recomputes the call. It looks into no list for the device, so q stands apart.
LIBRARY.define(
    f"drawing_pass(Tensor q, {_PASS}) -> Tensor[]",
    tags=(_COMPLIANT, torch.Tag.nondeterministic_seeded),
)
ANY_PASS = torch.ops.flash_attn_func.any_pass.default
DRAWING_PASS = torch.ops.flash_attn_func.drawing_pass.default
OPERATORS = ANY_PASS, DRAWING_PASS


def call_operator(problem: Problem) -> Results:
    """For a problem whose tokens come before its heads."""
    header, tensors = flatten(problem)
    slots = " ".join([f"{part}.{term}.{name}" for part, term, name in header.slots])
    description = slots, header.terms, " ".join(header.results), *header.options
    if "rng_state" in header.results:
        returned = DRAWING_PASS(tensors[0], list(tensors[1:]), *description)
    else:
        returned = ANY_PASS(list(tensors), *description)
    return dict(zip(header.results, returned, strict=True))


def decode(arguments: Sequence[Any]) -> Problem:
    """The problem that either operator was called for."""
    if isinstance(arguments[0], torch.Tensor):
        q, others, *description = arguments
        arguments = [q, *others], *description
    # torch leaves out trailing arguments that equal their defaults, which are those of Options.
    tensors, slot_names, terms, results, *options = arguments
    fields = (slot.split(".", 2) for slot in slot_names.split())
    slots = tuple(Slot(part, int(term), name) for part, term, name in fields)
    options = [tuple(option) if isinstance(option, list) else option for option in options]
    return Header(slots, terms, tuple(results.split()), Options(*options)).problem(tensors)
