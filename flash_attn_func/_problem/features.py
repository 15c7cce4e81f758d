"""What a problem asks of a back end beyond plain attention on q, k and v.

A feature is the name of any input or layout tensor that is present, or of any option that is not
at its default, or `derivative_in` such an input. So a new field is a new feature, which a back end
declines until it lists it.
"""

from __future__ import annotations

from .operands import Inputs, Layout, Options, captured_position, named
from .problem import Problem

# Every back end takes these. kernel_dropout is settled by `selection`, and a ring above it.
_BASIC = frozenset({"q", "k", "v", "scale", "backend", "kernel_dropout", "captured", "cache_step"})
_BASIC |= {"ring", "ring_fields"}
_FIELDS = Inputs._fields + Layout._fields + Options._fields
_DEFAULTS = (*Inputs(), *Layout(), *Options())
# Each field that is a feature: its place among all fields, its name and its default.
_OPTIONAL = [(n, name, _DEFAULTS[n]) for n, name in enumerate(_FIELDS) if name not in _BASIC]

WINDOWS = frozenset({"window_left", "window_right", "q_offset"})
PACKING = frozenset({"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"})
SEGMENTS = frozenset({"q_segments", "kv_segments"})
DROPOUT = frozenset({"dropout_p", "seeds", "return_dmask"})
# score_mod and mask_mod. All of a program's captured tensors count as the one input "captured_*".
_CAPTURED = "captured_*"
PROGRAM = frozenset({"program", "program_floats", "program_integers", "sequence_ids", _CAPTURED})
_DERIVATIVE = "derivative in "
DERIVATIVE_IN_CAPTURED = _DERIVATIVE + _CAPTURED
# The batch axes that vmap adds. They are folded away for a back end that does not list this.
MAPPED_AXES = "mapped_axes"
# `Problem.earlier_terms`. A back end that does not list this gets a pass for each term.
SEVERAL_TERMS = "several_terms"
# `Problem.whole_lse`. A back end that does not list this never gets one.
WHOLE_LSE = "whole_lse"
_OPTIONAL_INPUTS = {*Inputs._fields, _CAPTURED} - _BASIC
# All that a problem can use, but for captured inputs that are not a program's.
OF_FIELDS = frozenset(
    {*_OPTIONAL_INPUTS, *Layout._fields, *Options._fields, "return_dmask"} - _BASIC
).union(_DERIVATIVE + name for name in _OPTIONAL_INPUTS)

_USERS_NAMES = {
    "mask": "attn_mask",
    "slopes": "ALiBi (alibi_slopes)",
    "q_offsets": "q_offset for each sequence",
    **dict.fromkeys(PACKING, "packed input"),
    **dict.fromkeys(SEGMENTS, "segment ids"),
    **dict.fromkeys(DROPOUT, "dropout"),
    **dict.fromkeys(PROGRAM, "score_mod or mask_mod"),
    _CAPTURED: "captured tensors",
}


def derivative_in(name: str) -> str:
    return _DERIVATIVE + name


def used_by(problem: Problem) -> set[str]:
    """Without MAPPED_AXES, which no back end has to decline. A symbolic option counts as used,
    since comparing it would add a guard."""
    x, moving = problem.inputs[0], problem.needs
    values = x + problem.layout + problem.options
    used = {
        name
        for place, name, default in _OPTIONAL
        if (value := values[place]) is not default
        and (type(value) not in (int, float) or value != default)
    }
    if x.captured is not None:
        used.update(map(_input_feature, x.captured))
    for tangents in problem.inputs[1:]:
        moving = moving.union(named(tangents))
    if not moving <= _BASIC:
        used.update(derivative_in(_input_feature(name)) for name in moving - _BASIC)
    if problem.return_dmask:
        used.add("return_dmask")
    return used


def _input_feature(name: str) -> str:
    return name if captured_position(name) is None else _CAPTURED


def describe(feature: str) -> str:
    """In the words of the public functions."""
    if feature.startswith(_DERIVATIVE):
        return derivative_in(describe(feature.removeprefix(_DERIVATIVE)))
    return _USERS_NAMES.get(feature, feature)
