"""The jvp and vjp of any pass, each as other passes. docs/derivatives.md has the derivation.

Write Push(X) for the last term of F(X), and Pull(X, G) for the last term of J(X)'G. With X|s the
jet of the terms whose directions all lie outside s, and X ++ U the jet X + e U in a new direction:

    jvp of Push(X)       Push(X ++ tX)
    jvp of Pull(X, G)    Pull(X ++ tX, G ++ tG)
    vjp of Push(X), c    for X[s]: Pull(X|s, c)
    vjp of Pull(X, G), u for X[s]: Pull(X|s ++ u, G|s ++ 0)     for G[s]: Push(X|s ++ u)

A pass that returns several terms has the tangent of each in its jvp, and the sum of their vjps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from .._problem import Inputs, Outputs, Problem, Results, Saved, Slot, all_zero, grouped, terms_of

Run = Callable[[Problem], Results]
Term = TypeVar("Term", Inputs, Outputs)


def _outside(jet: tuple[Term, ...], directions: int) -> tuple[Term, ...]:
    return tuple(term for s, term in enumerate(jet) if not s & directions)


def _constant(term: Term, terms: int) -> tuple[Term, ...]:
    return (term,) + (type(term)(),) * (terms - 1)


def _without_tangents(saved: Saved) -> Saved:
    return Saved(saved.out, saved.lse, rng_state=saved.rng_state)


def _names(wanted: Sequence[Slot], part: str, term: int) -> frozenset[str]:
    return frozenset([slot.name for slot in wanted if slot.part == part and slot.term == term])


def jvp_problem(problem: Problem, tangents: Problem) -> Problem:
    """`tangents` has each tensor's tangent in that tensor's place."""
    saved = _without_tangents(problem.saved)
    if problem.cotangents and all_zero(*tangents.inputs):  # linear in the cotangents
        return problem._replace(cotangents=tangents.cotangents, saved=saved)
    if problem.kind == "backward" and tangents.saved.out is not None:
        saved = saved._replace(out_tangent=tangents.saved.out, lse_tangent=tangents.saved.lse)
    return problem._replace(
        inputs=problem.inputs + tangents.inputs,
        cotangents=problem.cotangents + tangents.cotangents,
        saved=saved,
        earlier_terms=tuple([s + len(problem.inputs) for s in problem.earlier_terms]),
    )


def vjp(
    run: Run, problem: Problem, cotangents: Results, wanted: Sequence[Slot]
) -> dict[Slot, Tensor]:
    """`cotangents` are named as the results that they belong to. Those that are zero are absent."""
    gradients: dict[Slot, Tensor] = {}
    for own, subsets, names in terms_of(problem):
        given = {name: cotangents[full] for name, full in names.items() if full in cotangents}
        if not given:
            continue
        slots = [Slot(part, subsets.index(s), name) for part, s, name in wanted if s in subsets]
        if problem.cotangents:
            found = _pullback_vjp(run, own, grouped(Inputs, given), slots)
        else:
            found = _pushforward_vjp(run, own, Outputs(**given), slots)
        for (part, s, name), gradient in found.items():
            slot = Slot(part, subsets[s], name)
            gradients[slot] = gradients[slot] + gradient if slot in gradients else gradient
    return gradients


def _pushforward_vjp(
    run: Run, problem: Problem, cotangent: Outputs, wanted: Sequence[Slot]
) -> dict[Slot, Tensor]:
    gradients: dict[Slot, Tensor] = {}
    for s in range(len(problem.inputs)):
        if needs := _names(wanted, "inputs", s):
            inputs = _outside(problem.inputs, s)
            cotangents = _constant(cotangent, len(inputs))
            pullback = problem._replace(inputs=inputs, cotangents=cotangents, needs=needs)
            for name, gradient in run(pullback).items():
                gradients[Slot("inputs", s, name)] = gradient
    return gradients


def _pullback_vjp(
    run: Run, problem: Problem, direction: Inputs, wanted: Sequence[Slot]
) -> dict[Slot, Tensor]:
    gradients: dict[Slot, Tensor] = {}
    for s in range(len(problem.inputs)):
        inputs, cotangents = _outside(problem.inputs, s), _outside(problem.cotangents, s)
        inputs += _constant(direction, len(inputs))
        saved = _without_tangents(problem.saved)
        pushforward = problem._replace(inputs=inputs, saved=saved, cotangents=(), needs=frozenset())

        if cotangent_needs := _names(wanted, "cotangents", s):
            tangent = run(pushforward)
            for name in cotangent_needs:
                gradients[Slot("cotangents", s, name)] = tangent[name]
            if len(inputs) == 2:
                saved = saved._replace(out_tangent=tangent["out"], lse_tangent=tangent["lse"])

        needs = _names(wanted, "inputs", s)
        if needs and not all_zero(*cotangents):
            cotangents += (Outputs(),) * len(cotangents)
            pullback = pushforward._replace(saved=saved, cotangents=cotangents, needs=needs)
            for name, gradient in run(pullback).items():
                gradients[Slot("inputs", s, name)] = gradient
    return gradients
