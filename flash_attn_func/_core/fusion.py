"""Runs a pass and its tangent in one sweep.

torch calls a Function's `forward`, and only then hands its `jvp` the tangents. So we look for them
first. `forward` runs both passes and keeps the tangent's results, and the rule's own pass takes
those if it finds the very same operands. Every Function is applied just as it would be otherwise,
so a wrong guess costs only time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._problem import Header, Problem, Results, Saved, all_zero, flatten, term_name
from .._torch_internals import forward_mode_active
from .._torch_internals.foresight import coming_tangents
from .._torch_internals.tracers import is_compiling_only, is_tracing
from .rules import jvp_problem

Run = Callable[[Problem], Results]


class Fusion:
    """Lasts for one application of a Function, which includes the call of its `jvp`."""

    def __init__(self, tangents: Problem) -> None:
        self._tangents: Problem | None = tangents
        self._foreseen: tuple[Problem, Results] | None = None

    @staticmethod
    def if_it_pays(header: Header, tensors: Sequence[Tensor]) -> Fusion | None:
        if header.terms > 1 or header.options.kernel_dropout or not _may_fuse(header):
            return None
        tangents = None if "dmask" in header.results else coming_tangents(tensors)
        moving = None if tangents is None else header.problem(tangents)
        return None if moving is None or all_zero(*moving.inputs) else Fusion(moving)

    def run(self, problem: Problem, run_plain: Run) -> Results:
        """The first pass to arrive is the Function's own. Later ones come from its rules."""
        tangents, self._tangents = self._tangents, None
        if tangents is not None:
            derivative = jvp_problem(problem, tangents)
            both = run_plain(derivative._replace(earlier_terms=(0,)))
            self._foreseen = derivative, {name: both[name] for name in problem.result_names}
            return {name: both[term_name(name, 0)] for name in problem.result_names}
        if self._foreseen is None or not _are_one_pass(self._foreseen[0], problem):
            return run_plain(problem)
        (_, results), self._foreseen = self._foreseen, None
        return results


def _may_fuse(header: Header) -> bool:
    """In a graph, a fused pass makes out depend on the tangents. Nothing else sees torch.compile's
    graph, but one that the user keeps may be differentiated, mapped, or folded by `linearize`."""
    if is_compiling_only():  # its graph opens forward mode without telling Python
        # It drops a backward pass whose gradients nobody uses, unless that has been fused.
        return header.kind == "forward" and not is_dynamo_compiling()
    return forward_mode_active() and not is_tracing()


def _are_one_pass(foreseen: Problem, asked: Problem) -> bool:
    """Both derive from one header, so only their operands can differ."""
    if len(foreseen.inputs) != len(asked.inputs):
        return False
    first, second = (flatten(x._replace(saved=Saved())) for x in (foreseen, asked))
    return first[0].slots == second[0].slots and all(map(is_, first[1], second[1]))
