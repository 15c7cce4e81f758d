"""Runs a pass that returns several terms on back ends that give only the last."""

from __future__ import annotations

from collections.abc import Callable

from .._problem import Problem, Results, Saved, terms_of


def run_term_by_term(problem: Problem, run_one: Callable[[Problem], Results]) -> Results:
    results: Results = {}
    saved = None
    for own, _, names in terms_of(problem):
        if own.kind == "forward":
            found = run_one(own._replace(saved=Saved()))
            saved = Saved(found["out"], found["lse"])
        else:
            found = run_one(own if saved is None else own._replace(saved=saved))
        results.update({full: found[name] for name, full in names.items()})
    return results
