"""Which passes the kernels run together with their tangents."""

from __future__ import annotations

from ..._mods.program import stage_of
from ..._problem import Problem, all_zero
from . import configs, target


def declines(problem: Problem) -> str | None:
    """Why the terms of this pass take a pass each."""
    q, direction = problem.q, problem.inputs[1]
    if problem.cotangents:
        sweep = "fused curvature dk dv"
        if not problem.needs <= {"q", "k", "v"}:
            return "it fuses only the gradients of q, k and v with their tangents"
        if all_zero(direction._replace(v=None)):
            return "it fuses gradients with their tangents only if the scores have one"
    else:
        sweep = "fused tangent"
        if all_zero(direction):
            return "it has no tangent to fuse"
        if problem.options.program is not None and _may_fault(problem):
            return "only its forward kernel checks the indices of a score or mask function"
    found, dim = target.of(q.device), max(q.shape[3], problem.v.shape[3])
    if found is None or not configs.candidates(sweep, found.architecture, q.dtype.itemsize, dim):
        return f"a fused {problem.kind} pass would not pay in {q.dtype} at head dim {dim}"
    return None


def _may_fault(problem: Problem) -> bool:
    forward = problem._replace(inputs=problem.inputs[:1], earlier_terms=())
    return stage_of(forward).fault is not None
