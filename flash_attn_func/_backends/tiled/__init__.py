"""Our own engine in torch ops: every pass and option on any device, in memory linear in length."""

from __future__ import annotations

from ..._problem import Pass, Problem, Tensors
from ..pieces import run_in_pieces
from .dmask import dropout_mask
from .sweep import sweep

PASSES: tuple[Pass, ...] = ("forward", "backward", "tangent", "curvature", "higher")
KERNEL_DROPOUT = False


def declines(problem: Problem) -> str | None:
    return None


def run(problem: Problem) -> Tensors:
    results = run_in_pieces(problem, sweep)
    return (*results, None, dropout_mask(problem)) if problem.return_dmask else results
