"""Our own engine in torch ops: every pass and option on any device, in memory linear in length."""

from __future__ import annotations

from ..._problem import Problem, Results, features
from ..pieces import run_in_pieces
from ..protocol import Backend
from .dmask import dropout_mask
from .sweep import sweep


def run_tiled(problem: Problem) -> Results:
    results = run_in_pieces(problem, sweep)
    return results | {"dmask": dropout_mask(problem)} if problem.return_dmask else results


BACKEND = Backend(
    passes=("forward", "backward", "tangent", "curvature", "higher"),
    features=features.WINDOWS
    | features.PACKING
    | features.SEGMENTS
    | features.DROPOUT
    | features.PROGRAM
    | {"q_offsets", "softcap", "deterministic", features.DERIVATIVE_IN_CAPTURED}
    | {"mask", features.derivative_in("mask"), "slopes", features.derivative_in("slopes")},
    run=run_tiled,
)
