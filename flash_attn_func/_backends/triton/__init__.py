"""Our own fused kernels. docs/triton.md describes them. triton is imported on first use."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._mods.program import stage_of
from ..._problem import Problem, Results, features
from ..protocol import Backend
from ..tiled.dmask import dropout_mask
from . import fusing, pages, target
from .configs import largest_dim
from .spellings import is_spelled

_MOST_TOKENS = 2**29  # sums of a few token indices are 32-bit


def _declines(problem: Problem) -> str | None:
    q, k, v = problem.q, problem.k, problem.v
    if q.dtype is torch.float64:
        return "it has no float64 kernels"
    if q.dtype is torch.bfloat16 and target.interpreting():
        return "Triton's interpreter cannot multiply bfloat16"
    dim, limit = max(q.shape[3], v.shape[3]), largest_dim(problem.kind, q.dtype.itemsize)
    if dim > limit:
        return f"its {problem.kind} kernel takes head dims up to {limit} in {q.dtype}, got {dim}"
    table = problem.layout.block_table
    if max(q.shape[1], k.shape[1] * (1 if table is None else table.shape[2])) > _MOST_TOKENS:
        return f"it takes up to {_MOST_TOKENS} tokens in a batch row"
    for node in () if problem.options.program is None else stage_of(problem).nodes:
        if not is_spelled(node.op, node.kind):
            return f"a score or mask function takes {node.op} in float64"
    is_repeatable = problem.options.deterministic or torch.are_deterministic_algorithms_enabled()
    if is_repeatable and problem.options.program is not None and stage_of(problem).gradients:
        return "it sums a captured tensor's gradient with atomics, which is not deterministic"
    if problem.earlier_terms and (reason := fusing.declines(problem)):
        return reason
    return None if table is None else pages.declines(problem)


def _run_triton(problem: Problem) -> Results:
    from .passes import launch_pass

    with torch.cuda.device_of(problem.q):
        results = launch_pass(problem)
    return results | {"dmask": dropout_mask(problem)} if problem.return_dmask else results


def mend(
    problem: Problem, results: Results, witness: Tensor | None, largest_forward_lse: float
) -> Results:
    """Another back end's forward or backward results, with the untrustworthy heads overwritten."""
    from . import passes

    with torch.cuda.device_of(problem.q):
        return passes.mend_pass(problem, passes.Mending(results, witness), largest_forward_lse)


BACKEND = Backend(
    passes=("forward", "backward", "tangent", "curvature"),
    features=features.WINDOWS
    | features.PACKING
    | features.SEGMENTS
    | features.DROPOUT
    | features.PROGRAM
    | {"q_offsets", "block_table", "softcap", "deterministic", "mask", "slopes"}
    | {features.derivative_in("mask"), features.derivative_in("slopes")}
    | {features.DERIVATIVE_IN_CAPTURED, features.SEVERAL_TERMS},
    run=_run_triton,
    unavailable=lambda problem: target.why_not_on(problem.q.device),
    declines=_declines,
    understudies=lambda: ("tiled",) if target.is_too_old() else (),
)
