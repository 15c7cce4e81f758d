"""The four passes, as sequences of kernel launches.

A sweep gives each program one tile of queries or of keys. With no tangent or gradient left out,
the passes take this many matrix products of size Sq Sk D:

    forward     2, by query
    tangent     5, by query
    backward    3 by query for dq, and 4 by key for dk and dv; 5 if those take a launch each
    curvature   8 and 10, or 13, likewise; after a tangent sweep, unless its result is at hand
"""

from __future__ import annotations

from ..._problem import Problem, Results, all_zero
from .gradients import pull_back
from .operands import without_padding
from .outputs import find_softmax, forward, read_direction, tangent
from .sweeps import Sweeps


def launch_pass(problem: Problem) -> Results:
    if problem.cotangents:
        return pull_back(problem)
    if problem.kind == "tangent" and all_zero(problem.inputs[1]):
        return problem.blank_results()
    sweeps = Sweeps(problem)
    results = sweeps.new_results()
    out, lse = results["out"], results["lse"]
    if problem.kind == "forward":
        forward(sweeps, out, lse)
    else:
        direction = read_direction(sweeps, problem.inputs[1])
        tangent(sweeps, direction, find_softmax(sweeps), out, lse)
    return {"out": without_padding(out, problem.v.shape[3]), "lse": lse}
