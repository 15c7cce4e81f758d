"""Each reduction over a short vector's elements, in terms of a program's operations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from operator import add, and_, gt, lt, mul, or_
from typing import Any

from ..program import Value, apply, where
from .formulas import FORMULAS, Formula, absolute, equal, exp, log, sqrt

_is_nan, _is_finite = FORMULAS["isnan"], FORMULAS["isfinite"]


def _sum(*elements: Value) -> Value:
    return reduce(add, elements)


def _extremum(op: str, *elements: Value) -> Value:
    """Ties share the derivative evenly, which a chain of pairs does only for two."""
    extreme = reduce(partial(apply, op), elements)
    if len(elements) <= 2 or not extreme.is_floating:
        return extreme
    fixed, one = apply("detach", extreme), extreme.graph.literal(1, extreme.kind)
    ties = _sum(*(where(equal(x, fixed), one, 0) for x in elements))
    change = _sum(*(where(equal(x, fixed), x - apply("detach", x), 0) for x in elements))
    return where(_is_finite(fixed), fixed + change / ties, extreme)


def _first_extreme(beats: Any, elements: Sequence[Value]) -> tuple[Value, Value]:
    """Its value, and its place as a number of the same kind. NaN wins."""
    best = elements[0]
    place = best.graph.literal(0, best.kind)
    for n, x in enumerate(elements[1:], 1):
        wins = beats(x, best) | (_is_nan(x) & ~_is_nan(best))
        best, place = where(wins, x, best), where(wins, n, place)
    return best, place


def _norm(*elements: Value, p: Value | None = None) -> Value:
    """At the origin it has no slope, as in torch, and no higher derivative either."""
    total = _sum(*(x * x if p is None else apply("power", absolute(x), p) for x in elements))
    return where(equal(total, 0), 0, sqrt(total) if p is None else apply("power", total, 1 / p))


def _logsumexp(*elements: Value) -> Value:
    peak = apply("detach", reduce(partial(apply, "maximum"), elements))
    peak = where(_is_finite(peak), peak, 0)
    return log(_sum(*(exp(x - peak) for x in elements))) + peak


def pick(index: Value, *elements: Value) -> Value:
    """An index out of range divides by 0, and so fails as it does in a captured tensor."""
    size = len(elements)
    is_in_range = apply("to_int", (index >= -size) & (index < size))
    place = apply("floor_divide", where(index < 0, index + size, index), is_in_range)
    # `where` drops a choice between equal elements, so the last choice is of a value apart.
    picked = index.graph.literal(False if elements[0].kind == "bool" else 0, elements[0].kind)
    for n, x in enumerate(elements):
        picked = where(equal(place, n), x, picked)
    return picked


REDUCTIONS: dict[str, Formula] = {
    "sum": _sum,
    "mean": lambda *elements: _sum(*elements) / len(elements),
    "prod": lambda *elements: reduce(mul, elements),
    "amax": partial(_extremum, "maximum"),
    "amin": partial(_extremum, "minimum"),
    "first_max": lambda *elements: _first_extreme(gt, elements)[0],
    "first_min": lambda *elements: _first_extreme(lt, elements)[0],
    "argmax": lambda *elements: _first_extreme(gt, elements)[1],
    "argmin": lambda *elements: _first_extreme(lt, elements)[1],
    "logical_any": lambda *elements: reduce(or_, elements),
    "logical_all": lambda *elements: reduce(and_, elements),
    "norm": _norm,
    "logsumexp": _logsumexp,
}
