"""A Problem as the arguments of an autograd Function: one header, then its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._problem import Inputs, Layout, Outputs, Problem, Saved, Tensors

INPUTS, OUTPUTS = len(Inputs._fields), len(Outputs._fields)
SAVED_START = len(Layout._fields)
INPUTS_START = SAVED_START + len(Saved._fields)
MASK = Inputs._fields.index("mask")


class Header:
    """What a Problem holds besides tensors. Not a tuple, which torch.func would take apart."""

    __slots__ = ("cotangents_start", "needs", "options", "return_dmask")

    def __init__(self, problem: Problem) -> None:
        self.options = problem.options
        self.needs = problem.needs
        self.return_dmask = problem.return_dmask
        self.cotangents_start = INPUTS_START + INPUTS * len(problem.inputs)

    def problem(self, values: Sequence[Any]) -> Problem:
        """Rebuild the problem from its tensors, or arrange anything given per tensor likewise."""
        split = self.cotangents_start
        return Problem(
            tuple([Inputs(*values[i : i + INPUTS]) for i in range(INPUTS_START, split, INPUTS)]),
            Layout(*values[:SAVED_START]),
            self.options,
            Saved(*values[SAVED_START:INPUTS_START]),
            tuple([Outputs(*values[i : i + OUTPUTS]) for i in range(split, len(values), OUTPUTS)]),
            self.needs,
            self.return_dmask,
        )

    def mask_positions(self) -> range:
        return range(INPUTS_START + MASK, self.cotangents_start, INPUTS)


def flatten(problem: Problem) -> Tensors:
    return sum(problem.inputs + problem.cotangents, problem.layout + problem.saved)
