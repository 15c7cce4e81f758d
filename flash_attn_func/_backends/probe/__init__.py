"""No GPU kernel serves a kind of call before it has matched the tiled engine on a small one.

docs/checking.md describes the probe. Back ends need not know of it: `selection` asks for them.
"""

from __future__ import annotations

from functools import partial

import torch

from ..._problem import Problem, device_type, features
from ..._torch_internals import has_values
from . import verdicts
from .recipe import family_of, recipes
from .trial import Contestants, run_trial
from .verdicts import Subject, applies_to

__all__ = ["Contestants", "has_warned", "why_failed", "why_unproved"]

_REFERENCE = "tiled"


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
    q, family = problem.q, None
    # A vendor's dropout is chosen while tracing too, when sizes may be symbols.
    if not problem.options.kernel_dropout or has_values(q):
        family = name, q.device, verdicts.switches(q.dtype), family_of(problem)
        if family in verdicts.by_family:
            return verdicts.by_family[family]
    subject, small = _subject(name, problem), recipes(problem)
    trial = partial(run_trial, name, small, problem, contestants)
    reason = verdicts.why_unproved(subject, small, trial)
    # A score function fails only with its own numbers, which a family leaves out.
    if family is not None and verdicts.key_for_any_numbers(subject, small) in verdicts.outcomes:
        verdicts.by_family[family] = reason
    return reason


def has_warned(name: str, device: torch.device) -> bool:
    return (name, device) in verdicts.warned


def _is_probed(name: str, problem: Problem) -> bool:
    """A backward pass that replays a vendor's dropout was proved with its forward pass."""
    if name == _REFERENCE or not applies_to(device_type(problem.q)):
        return False
    return not (problem.options.kernel_dropout and problem.cotangents)


def _subject(name: str, problem: Problem) -> Subject:
    q, v = problem.q, problem.v
    used = {features.describe(feature) for feature in features.used_by(problem)}
    subject, options = Subject.of(name, _work(problem), q, v, used), problem.options
    if options.program is None:
        return subject
    functions = options.program, options.program_floats, options.program_integers
    return subject._replace(functions=functions)


def _work(problem: Problem) -> str:
    if problem.options.kernel_dropout:
        return "forward and backward pass"
    if problem.options.cache_step and problem.kind == "forward":  # it has kernels of its own
        return "KV-cache step"
    return f"{'fused ' * bool(problem.earlier_terms)}{problem.kind} pass"
