"""Interval arithmetic on a program: what its conditions can be anywhere in a rectangle of pairs.

The result is more nodes of the same graph, with these besides those of `graph.Node`:

    op                         constants        value
    query_low, query_high      ()               the rectangle's first and last q_idx
    key_low, key_high          ()               and kv_idx
    box                        (tensor, term)   the elements between two operands for each axis
    box_low, box_high          ()               the least and greatest of a box; a bool is an int
    box_is_known               ()               false if those mean nothing. It must be false for
                                                NaN or an index out of range, and may always be.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from .graph import FLOATING, Graph, Kind, Node, Value, apply, needed, where

# Operands within these neither wrap, nor overflow to infinity.
_SUMMAND, _FACTOR = 2**61, 2**31


class Truth(NamedTuple):
    may: Value  # false only if the condition holds at no pair
    must: Value  # true only if it holds at every pair


class _Interval(NamedTuple):
    low: Value
    high: Value
    is_known: Value  # if so, every value lies between the two, and none is NaN


def bound(conditions: Sequence[Value]) -> list[Truth]:
    """The conditions do not depend on the score."""
    graph = conditions[0].graph
    varying: set[int] = set()
    found: dict[int, Any] = {}
    for place in needed(graph.nodes, [condition.place for condition in conditions]):
        node = graph.nodes[place]
        if node.op in ("query", "key", "score") or varying.intersection(node.operands):
            varying.add(place)
            found[place] = _bounded(graph, node, [found[x] for x in node.operands])
        else:
            found[place] = _exact(Value(graph, place))
    return [found[condition.place] for condition in conditions]


def _exact(x: Value) -> Truth | _Interval:
    if x.kind == "bool":
        return Truth(x, x)
    return _Interval(x, x, apply("equal", x, x) if x.is_floating else x.graph.literal(True))


def _bounded(graph: Graph, node: Node, operands: list[Any]) -> Truth | _Interval:
    if node.op in ("query", "key"):
        low, high = (graph.leaf(f"{node.op}_{end}", "int") for end in ("low", "high"))
        return _Interval(low, high, graph.literal(True))
    if node.op == "load":
        return _load(graph, node, operands)
    if node.op in _MONOTONIC and isinstance(operands[0], _Interval):
        (x,) = operands
        return _Interval(apply(node.op, x.low), apply(node.op, x.high), x.is_known)
    rules = _CONDITIONS if node.kind == "bool" else _NUMBERS
    if node.op in rules:
        return rules[node.op](*operands)
    zero = graph.literal(0, node.kind)
    return _Interval(zero, zero, graph.literal(False))


def _load(graph: Graph, node: Node, indices: list[_Interval]) -> Truth | _Interval:
    corners = tuple(end.place for index in indices for end in (index.low, index.high))
    box = (graph.add(Node("box", node.kind, corners, node.constants)).place,)
    kind: Kind = node.kind if node.kind in FLOATING else "int"
    low, high = (graph.add(Node(op, kind, box)) for op in ("box_low", "box_high"))
    is_known = graph.add(Node("box_is_known", "bool", box)) & _known(*indices)
    if node.kind == "bool":
        return _truth(is_known, may=high > 0, must=low > 0)
    return _Interval(low, high, is_known)


def _known(*intervals: _Interval) -> Value:
    return reduce(and_, (x.is_known for x in intervals))


def _within(limit: int, *intervals: _Interval) -> Value:
    return reduce(and_, (x.is_known & (x.low >= -limit) & (x.high <= limit) for x in intervals))


def _extreme(op: str, *values: Value) -> Value:
    distinct = {value.place: value for value in values}
    return reduce(lambda a, b: apply(op, a, b), distinct.values())


def _at_corners(op: str, a: _Interval, b: _Interval, is_known: Value) -> _Interval:
    """For an operation that is monotonic in each operand while the other is fixed."""
    corners = [apply(op, x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return _Interval(_extreme("minimum", *corners), _extreme("maximum", *corners), is_known)


def _increasing(op: str, a: _Interval, b: _Interval, is_known: Value) -> _Interval:
    return _Interval(apply(op, a.low, b.low), apply(op, a.high, b.high), is_known)


def _abs(x: _Interval) -> _Interval:
    low = apply("maximum", apply("maximum", x.low, -x.high), 0)
    return _Interval(low, apply("maximum", -x.low, x.high), _within(_SUMMAND, x))


def _remainder(a: _Interval, b: _Interval) -> _Interval:
    first, last = (apply("floor_divide", end, b.low) for end in (a.low, a.high))
    in_one_period = a.is_known & _same(b.low, b.high) & _same(first, last)
    low = where(in_one_period, a.low - first * b.low, 0)
    high = where(in_one_period, a.high - first * b.low, b.high - 1)
    return _Interval(low, high, b.is_known & (b.low > 0))


def _bits_in_common(a: _Interval, b: _Interval) -> _Interval:
    """b = 2^n - 1 takes a remainder, as a cast to a narrow integer does."""
    is_low_bits = _same(b.low, b.high) & apply("equal", b.low & (b.low + 1), 0)
    in_one_period = a.is_known & is_low_bits & _same(a.low | b.low, a.high | b.low)
    low = where(in_one_period, a.low & b.low, 0)
    high = where(in_one_period, a.high & b.low, b.high)
    return _Interval(low, high, b.is_known & (b.low >= 0))


def _to_int(x: Truth | _Interval) -> _Interval:
    if isinstance(x, Truth):
        return _Interval(apply("to_int", x.must), apply("to_int", x.may), x.may.graph.literal(True))
    return _Interval(apply("to_int", x.low), apply("to_int", x.high), _within(_SUMMAND, x))


def _choice(condition: Truth, a: _Interval, b: _Interval) -> _Interval:
    def chosen(either: Value, first: Value, second: Value) -> Value:
        return where(condition.must, first, where(condition.may, either, second))

    return _Interval(
        chosen(_extreme("minimum", a.low, b.low), a.low, b.low),
        chosen(_extreme("maximum", a.high, b.high), a.high, b.high),
        chosen(_known(a, b), a.is_known, b.is_known),
    )


def _same(a: Value, b: Value) -> Value:
    return a.graph.literal(True) if a.place == b.place else apply("equal", a, b)


def _truth(is_known: Value, may: Value, must: Value) -> Truth:
    return Truth(~is_known | may, is_known & must)


def _equal(a: _Interval, b: _Interval) -> Truth:
    overlap = (a.low <= b.high) & (b.low <= a.high)
    return _truth(_known(a, b), may=overlap, must=(a.high <= b.low) & (b.high <= a.low))


def _not(x: Truth) -> Truth:
    return Truth(~x.must, ~x.may)


def _and(a: Truth, b: Truth) -> Truth:
    return Truth(a.may & b.may, a.must & b.must)


def _or(a: Truth, b: Truth) -> Truth:
    return Truth(a.may | b.may, a.must | b.must)


def _either(condition: Truth, a: Truth, b: Truth) -> Truth:
    return _or(_and(condition, a), _and(_not(condition), b))


_MONOTONIC = (
    *("to_float", "to_double", "floor", "round", "detach"),
    *("round_to_float32", "round_to_float16", "round_to_bfloat16"),
)
# Rounding is monotonic, so these hold for floats too. Any other operation has no known bounds.
_NUMBERS: dict[str, Callable[..., _Interval]] = {
    "add": lambda a, b: _increasing("add", a, b, _within(_SUMMAND, a, b)),
    "subtract": lambda a, b: _Interval(a.low - b.high, a.high - b.low, _within(_SUMMAND, a, b)),
    "negate": lambda x: _Interval(-x.high, -x.low, _within(_SUMMAND, x)),
    "abs": _abs,
    "minimum": lambda a, b: _increasing("minimum", a, b, _known(a, b)),
    "maximum": lambda a, b: _increasing("maximum", a, b, _known(a, b)),
    "multiply": lambda a, b: _at_corners("multiply", a, b, _within(_FACTOR, a, b)),
    "divide": lambda a, b: _at_corners("divide", a, b, _within(_SUMMAND, a, b) & (b.low > 0)),
    "floor_divide": lambda a, b: _at_corners("floor_divide", a, b, _known(a, b) & (b.low > 0)),
    "shift_right": lambda a, b: _at_corners("shift_right", a, b, _known(a, b) & (b.low >= 0)),
    "sqrt": lambda x: _Interval(
        apply("sqrt", x.low), apply("sqrt", x.high), x.is_known & (x.low >= 0)
    ),
    "remainder": _remainder,
    "and": _bits_in_common,
    "to_int": _to_int,
    "where": _choice,
}
_CONDITIONS: dict[str, Callable[..., Truth]] = {
    "less": lambda a, b: _truth(_known(a, b), may=a.low < b.high, must=a.high < b.low),
    "less_equal": lambda a, b: _truth(_known(a, b), may=a.low <= b.high, must=a.high <= b.low),
    "equal": _equal,
    "not_equal": lambda a, b: _not(_equal(a, b)),
    "not": _not,
    "and": _and,
    "or": _or,
    "xor": lambda a, b: _either(a, _not(b), b),
    "where": _either,
}
