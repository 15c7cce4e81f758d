"""Between `Problem.heads_first` and the order of axes that operators and back ends know."""

from __future__ import annotations

from typing import Any

from .operands import ROLES, Group, Inputs, Outputs, Saved
from .problem import Problem, Results

_HAVE_HEADS = frozenset(name for name, role in ROLES.items() if role in ("rows", "keys"))
_POSITIONS: dict[type, list[int]] = {
    kind: [position for position, name in enumerate(kind._fields) if name in _HAVE_HEADS]
    for kind in (Inputs, Outputs, Saved)
}


def with_tokens_first(problem: Problem) -> Problem:
    if not problem.heads_first:
        return problem
    return problem._replace(
        inputs=tuple(map(_transposed, problem.inputs)),
        cotangents=tuple(map(_transposed, problem.cotangents)),
        saved=problem.saved if problem.saved.out is None else _transposed(problem.saved),
        heads_first=False,
    )


def in_order_of(problem: Problem, results: Results) -> Results:
    """The results of `with_tokens_first(problem)`, as those of `problem`."""
    if not problem.heads_first:
        return results
    return {
        name: result.transpose(-3, -2) if name.partition(".")[0] in _HAVE_HEADS else result
        for name, result in results.items()
    }


def _transposed(group: Group) -> Group:
    fields: list[Any] = list(group)
    for position in _POSITIONS[type(group)]:
        if fields[position] is not None:
            fields[position] = fields[position].transpose(-3, -2)
    return type(group)(*fields)
