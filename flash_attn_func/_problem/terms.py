"""A pass that returns several terms, as one pass for each. Term s depends only on its subsets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .operands import Saved
from .problem import Problem, term_name


class Term(NamedTuple):
    """One of the terms that a larger pass returns."""

    problem: Problem  # whose last term it is
    subsets: list[int]  # for each term of that problem, its place in the larger one
    names: dict[str, str]  # for each result of that problem, its name in the larger one


def terms_of(problem: Problem) -> Iterator[Term]:
    """In rising order, so that a forward pass comes before what needs its results."""
    last, whole = len(problem.inputs) - 1, problem._replace(earlier_terms=())
    for term in sorted(problem.earlier_terms):
        subsets = [s for s in range(term + 1) if s & term == s]
        smaller = whole._replace(
            inputs=tuple([problem.inputs[s] for s in subsets]),
            cotangents=tuple([problem.cotangents[s] for s in subsets if problem.cotangents]),
            saved=Saved(problem.saved.out, problem.saved.lse),
        )
        yield Term(smaller, subsets, {name: term_name(name, term) for name in whole.result_names})
    yield Term(whole, list(range(last + 1)), {name: name for name in whole.result_names})
