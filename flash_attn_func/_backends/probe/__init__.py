"""No GPU kernel serves a kind of call before it has matched the tiled engine on a small one.

docs/checking.md describes the probe. Back ends need not know of it: `selection` asks for them.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ..._problem import Problem, device_type, features
from ..._torch_internals import has_values
from . import verdicts
from .recipe import recipes, shares_offsets
from .trial import Contestants, run_trial
from .verdicts import Subject, applies_to

__all__ = ["Contestants", "has_warned", "why_failed", "why_unproved"]

_REFERENCE = "tiled"
_MOST_RECENT = 4096
# The outcomes for whole calls, sizes and all. A look-up costs far less than working out a recipe.
_recent: dict[Hashable, str | None] = {}


def why_failed(name: str, problem: Problem) -> str | None:
    """What an earlier probe holds against this call. Runs nothing."""
    if not any(list(verdicts.outcomes.values())) or not _is_probed(name, problem):
        return None
    subject = _subject(name, problem)
    small = recipes(problem) if has_values(problem.q) else None
    return verdicts.outcomes.get(verdicts.key_of(subject, small), verdicts.failures.get(subject))


def why_unproved(name: str, problem: Problem, contestants: Contestants) -> str | None:
    """Runs the probe if it is due. The back end must accept the problem otherwise."""
    if not _is_probed(name, problem):
        return None
    # A vendor's dropout is chosen while tracing too, when sizes may be symbols.
    has_sizes = not problem.options.kernel_dropout or has_values(problem.q)
    signature = _signature(name, problem) if has_sizes else None
    with suppress(KeyError):
        return _recent[signature]
    subject, small = _subject(name, problem), recipes(problem)
    trial = partial(run_trial, name, small, problem, contestants)
    reason = verdicts.why_unproved(subject, small, trial)
    if has_sizes and verdicts.key_of(subject, small) in verdicts.outcomes:
        if len(_recent) >= _MOST_RECENT:
            _recent.clear()
        _recent[signature] = reason
    return reason


def has_warned(name: str, device: torch.device) -> bool:
    return (name, device) in verdicts.warned


def _is_probed(name: str, problem: Problem) -> bool:
    """A backward pass that replays a vendor's dropout was proved with its forward pass."""
    if name == _REFERENCE or not applies_to(device_type(problem.q)):
        return False
    return not (problem.options.kernel_dropout and problem.cotangents)


def _signature(name: str, problem: Problem) -> Hashable:
    q, groups = problem.q, (*problem.inputs, *problem.cotangents, problem.layout, problem.saved)
    return (
        name,
        q.device,
        verdicts.switches(q.dtype),
        problem.options,
        problem.needs,
        problem.return_dmask,
        problem.result_layout,
        problem.packed and shares_offsets(problem),
        *[None if field is None else _form(field) for group in groups for field in group],
    )


def _form(field: Tensor | Mapping[str, Tensor]) -> Hashable:
    if isinstance(field, Tensor):
        return field.shape, field.stride(), field.dtype
    return tuple([(name, _form(tensor)) for name, tensor in field.items()])


def _subject(name: str, problem: Problem) -> Subject:
    q, v = problem.q, problem.v
    work = "forward and backward pass" if problem.options.kernel_dropout else f"{problem.kind} pass"
    used = {features.describe(feature) for feature in features.used_by(problem)}
    subject, options = Subject.of(name, work, q, v, used), problem.options
    if options.program is None:
        return subject
    functions = options.program, options.program_floats, options.program_integers
    return subject._replace(functions=functions)
