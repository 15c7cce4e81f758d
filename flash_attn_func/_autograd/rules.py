"""The jvp and vjp of any pass, each as other passes. docs/derivatives.md has the derivation.

Write Push(X) for the last term of F(X), and Pull(X, G) for the last term of J(X)'G. With X|s the
jet of the terms whose directions all lie outside s, and X ++ U the jet X + e U in a new direction:

    jvp of Push(X)       Push(X ++ tX)
    jvp of Pull(X, G)    Pull(X ++ tX, G ++ tG)
    vjp of Push(X), c    for X[s]: Pull(X|s, c)
    vjp of Pull(X, G), u for X[s]: Pull(X|s ++ u, G|s ++ 0)     for G[s]: Push(X|s ++ u)
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .._problem import Inputs, Outputs, Problem, Saved, Tensors, all_zero

Run = Callable[[Problem], Tensors]
Term = TypeVar("Term", Inputs, Outputs)


def _outside(jet: tuple[Term, ...], directions: int) -> tuple[Term, ...]:
    return tuple(term for s, term in enumerate(jet) if not s & directions)


def _constant(term: Term, terms: int) -> tuple[Term, ...]:
    return (term,) + (type(term)(),) * (terms - 1)


def _without_tangents(saved: Saved) -> Saved:
    return Saved(saved.out, saved.lse, rng_state=saved.rng_state)


def jvp_problem(problem: Problem, tangents: Problem) -> Problem:
    saved = _without_tangents(problem.saved)
    if problem.cotangents and all_zero(*tangents.inputs):  # linear in the cotangents
        return problem._replace(cotangents=tangents.cotangents, saved=saved)
    if problem.kind == "backward" and tangents.saved.out is not None:
        saved = saved._replace(out_tangent=tangents.saved.out, lse_tangent=tangents.saved.lse)
    return problem._replace(
        inputs=problem.inputs + tangents.inputs,
        cotangents=problem.cotangents + tangents.cotangents,
        saved=saved,
        return_dmask=False,
    )


def pushforward_vjp(run: Run, problem: Problem, cotangent: Outputs, wanted: Problem) -> Tensors:
    """The gradients of every input term, flat. `wanted` has a bool in place of each tensor."""
    gradients: Tensors = ()
    for s, needs in enumerate(wanted.inputs):
        inputs = _outside(problem.inputs, s)
        cotangents = _constant(cotangent, len(inputs))
        pullback = problem._replace(inputs=inputs, cotangents=cotangents, needs=_flags(needs))
        gradients += tuple(run(pullback)) if any(needs) else Inputs()
    return gradients


def pullback_vjp(run: Run, problem: Problem, direction: Inputs, wanted: Problem) -> Tensors:
    """The gradients of every input term and then every cotangent term, flat."""
    of_inputs: Tensors = ()
    of_cotangents: Tensors = ()
    for s, (needs, cotangent_needs) in enumerate(
        zip(wanted.inputs, wanted.cotangents, strict=True)
    ):
        inputs, cotangents = _outside(problem.inputs, s), _outside(problem.cotangents, s)
        inputs += _constant(direction, len(inputs))
        saved = _without_tangents(problem.saved)
        pushforward = Problem(inputs, problem.layout, problem.options, saved)

        tangent = run(pushforward) if any(cotangent_needs) else Outputs()
        pairs = zip(tangent, cotangent_needs, strict=True)
        of_cotangents += tuple(t if need else None for t, need in pairs)

        if not any(needs) or all_zero(*cotangents):
            of_inputs += Inputs()
            continue
        if len(inputs) == 2:
            saved = saved._replace(out_tangent=tangent[0], lse_tangent=tangent[1])
        cotangents += (Outputs(),) * len(cotangents)
        pullback = pushforward._replace(saved=saved, cotangents=cotangents, needs=_flags(needs))
        of_inputs += tuple(run(pullback))
    return of_inputs + of_cotangents


def _flags(needs: Inputs) -> tuple[bool, ...]:
    return tuple(map(bool, needs))
