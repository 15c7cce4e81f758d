"""The four passes, as sequences of kernel launches.

A sweep gives each program one tile of queries or of keys. With no tangent or gradient left out,
the passes take this many matrix products of size Sq Sk D:

    forward     2, by query
    tangent     5, by query
    backward    3 by query for dq, and 4 by key for dk and dv; 5 if those take a launch each
    curvature   8 and 10, or 13, likewise; after a tangent sweep, unless its result is at hand

Fused with the pass before it, a tangent pass takes 6, and a curvature pass 9 and 12.

A derivative that reads a saved lse first repeats the softmax for the suspects that
kernels/suspects.py finds.
"""

from __future__ import annotations

from ..._problem import Problem, Results, all_zero, present, term_name
from .gradients import pull_back
from .operands import as_operand, new_operand, without_padding
from .outputs import Mending, check_of, find_primal, forward, fused_tangent, read_direction, tangent
from .sweeps import Sweeps


def launch_pass(problem: Problem) -> Results:
    if problem.cotangents:
        return pull_back(problem)
    if problem.kind == "tangent" and all_zero(problem.inputs[1]):
        return problem.blank_results()
    sweeps = Sweeps(problem)
    results = sweeps.new_results()
    out, lse = results["out"], results["lse"]
    if problem.kind == "forward" and sweeps.dtype.itemsize == 2:
        # A probe then proves the binary that mends half precision.
        forward(sweeps, new_operand(out), lse, check=check_of(lse))
    elif problem.kind == "forward":
        forward(sweeps, new_operand(out), lse)
    elif problem.earlier_terms:
        fused_tangent(sweeps, read_direction(sweeps, problem.inputs[1]), results)
    else:
        direction = read_direction(sweeps, problem.inputs[1])
        tangent(sweeps, direction, find_primal(sweeps, for_tangent=True), out, lse)
    for name in results.keys() & {"out", term_name("out", 0)}:
        results[name] = without_padding(results[name], problem.v.shape[3])
    return results


def mend_pass(problem: Problem, mending: Mending, largest_forward_lse: float) -> Results:
    """A forward or backward pass whose programs leave at once, unless they find a suspect."""
    if problem.cotangents:
        return pull_back(problem, mending)
    sweeps = Sweeps(problem, may_round=False)
    out, lse = as_operand(mending.results["out"], sweeps.dtype), mending.results["lse"].contiguous()
    check = check_of(lse, largest_forward_lse, mending.witness)
    forward(sweeps, out, lse, check=check, only_suspects=True)
    return {"out": without_padding(present(out.tensor), problem.v.shape[3]), "lse": lse}
