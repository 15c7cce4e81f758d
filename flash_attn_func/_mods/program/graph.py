"""Straight-line scalar programs, and a builder that shares equal nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

# An int has 64 bits. A float has the accumulation dtype, and a double is float64 whatever that is.
Kind = Literal["bool", "int", "float", "double"]
Number = bool | int | float
FLOATING: tuple[Kind, ...] = "float", "double"
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_KINDS: dict[type, Kind] = {bool: "bool", int: "int", float: "float"}
_CONVERSIONS: dict[str, Kind] = {"to_float": "float", "to_double": "double", "to_int": "int"}


class Node(NamedTuple):
    """An operation of `operations.OPERATIONS` on earlier nodes, or one of these:

    op                         constants        value
    score                      (term,)          that term of the score's jet
    batch, head, query, key    ()               b, h, q_idx and kv_idx
    argument                   (position,)      from the call's floats or integers, by its kind
    literal                    (value,)         that number, which is finite
    size                       (tensor, axis)   of a captured tensor, not counting its batch axes
    load                       (tensor, term)   the element at the operands, converted to its kind.
                                                A negative index wraps. One out of range gives any
                                                value, and reads nothing outside the tensor.
    """

    op: str
    kind: Kind
    operands: tuple[int, ...] = ()
    constants: tuple[Number, ...] = ()


class Graph:
    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._places = {node: place for place, node in enumerate(self.nodes)}

    def add(self, node: Node) -> Value:
        place = self._places.setdefault(node, len(self.nodes))
        if place == len(self.nodes):
            self.nodes.append(node)
        return Value(self, place)

    def leaf(self, op: str, kind: Kind, *constants: Number) -> Value:
        return self.add(Node(op, kind, (), constants))

    def literal(self, number: Number, beside: Kind | None = None) -> Value:
        """Beside a floating kind, any number takes that kind."""
        if beside is not None and beside in FLOATING:
            return self.leaf("literal", beside, float(number))
        return self.leaf("literal", _KINDS[type(number)], number)

    def operands(self, node: Node) -> list[Value]:
        return [Value(self, place) for place in node.operands]


class Value:
    """A node of a graph. A Python number that meets it becomes a literal."""

    def __init__(self, graph: Graph, place: int) -> None:
        self.graph, self.place = graph, place

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.place]

    @property
    def kind(self) -> Kind:
        return self.node.kind

    @property
    def is_floating(self) -> bool:
        return self.kind in FLOATING

    def is_literal(self, number: Number) -> bool:
        return self.node.op == "literal" and self.node.constants == (number,)

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("divide", other, self)

    def __neg__(self) -> Value:
        return apply("negate", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("less_equal", other, self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __invert__(self) -> Value:
        return apply("not", self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | Number


def result_kind(op: str, operand_kinds: Sequence[Kind]) -> Kind:
    return "bool" if op in COMPARISONS else _CONVERSIONS.get(op, operand_kinds[-1])


def apply(op: str, *operands: Operand) -> Value:
    given = [x for x in operands if isinstance(x, Value)]
    graph, kind = given[0].graph, given[-1].kind
    values = [x if isinstance(x, Value) else graph.literal(x, kind) for x in operands]
    simpler = _simplified(op, values)
    if simpler is not None:
        return simpler
    kind = result_kind(op, [x.kind for x in values])
    return graph.add(Node(op, kind, tuple(x.place for x in values)))


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return apply("where", condition, chosen, otherwise)


def _simplified(op: str, values: Sequence[Value]) -> Value | None:
    """A literal zero is an absent term, so it absorbs even NaN. Users' numbers are no literals."""
    first, last = values[0], values[-1]
    if op == "where":
        if values[1].place == last.place or first.is_literal(False):
            return last
        return values[1] if first.is_literal(True) else None
    if op in ("negate", "subtract") and last.is_literal(0):
        return first
    if op == "subtract" and first.is_literal(0):
        return -last
    if op == "not" and first.kind == "bool" and first.node.op == "literal":
        return first.graph.literal(first.is_literal(False))
    if op in ("to_float", "to_double") and first.is_floating and first.node.op == "literal":
        return first.graph.literal(first.node.constants[0], _CONVERSIONS[op])
    is_product = op in ("multiply", "times") or (op == "and" and first.kind == "bool")
    for one, other in ((first, last), (last, first)):
        if (op in ("add", "or") and one.is_literal(0)) or (is_product and one.is_literal(1)):
            return other
        if is_product and one.is_literal(0):
            return one
    return None


def depending_on(nodes: Sequence[Node], op: str) -> set[int]:
    """The places of the nodes with this op, and of all that depend on one."""
    found: set[int] = set()
    for place, node in enumerate(nodes):
        if node.op == op or found.intersection(node.operands):
            found.add(place)
    return found


def needed(nodes: Sequence[Node], results: Iterable[int]) -> list[int]:
    """The places of these results and of all that they depend on, in order."""
    live = set(results)
    for place in reversed(range(len(nodes))):
        if place in live:
            live.update(nodes[place].operands)
    return sorted(live)


def pruned(
    nodes: Sequence[Node], results: Iterable[int]
) -> tuple[tuple[Node, ...], dict[int, int]]:
    """Only the nodes that the results need, and the new place of each."""
    moved = {old: new for new, old in enumerate(needed(nodes, results))}
    kept = (nodes[old] for old in moved)
    return tuple(n._replace(operands=tuple(moved[x] for x in n.operands)) for n in kept), moved
