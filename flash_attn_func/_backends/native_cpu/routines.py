"""Cuts a stage into the routines that csrc/program_stage.h calls, around its hoisted values.

Their nodes are those of the stage and of its bounds, with these in addition:

    op          constants              value
    offset      (tensor, term, axis)   in memory, for the index that is its operand
    element     (tensor, term)         at the sum of such offsets; it replaces each load
    d_score     (term,)                that term of dS
    weight      ()                     the pair's softmax weight
    sum         (table,)               the gradient that has gathered in that table
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from ..._mods.program import Graph, Jet, Node, Stage, Value, apply, needed, where
from ..._mods.program.bounds import bound
from .binding import MOST_TERMS
from .hoisting import Axis, axes_of

GRADIENT = MOST_TERMS  # in place of a tensor's term
_HOISTED: tuple[Axis, ...] = ("head", "query", "key", "diagonal")
_ON_PAIRS = ("visible", "fault", "bound", "modify", "pull_back", "scatter_query")
Action = Literal["return", "judge", "set_score", "set_d_score", "set", "clear", "add", "scatter"]


class Effect(NamedTuple):
    action: Action
    target: int  # a term, a table or a tensor
    values: tuple[Value, ...]


class Routine(NamedTuple):
    axis: Axis  # along which its lanes lie
    effects: list[Effect]


class Routines:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.graph = stage, Graph(stage.nodes)
        self.table_axes: list[Axis] = []
        self.tables: dict[int, int] = {}  # of each hoisted node
        self.by_name = {
            **{f"tabulate_{axis}": Routine(axis, []) for axis in _HOISTED},
            **{name: Routine("pair", []) for name in _ON_PAIRS},
            **{f"scatter_{axis}": Routine(axis, []) for axis in _HOISTED[2:]},
        }
        visible, fault = self._value(stage.visible, True), self._value(stage.fault, False)
        shown, faulty = bound([visible, fault])
        self._lowered = self._lower_loads()
        self._emit("visible", "return", 0, visible)
        self._emit("fault", "return", 0, fault)
        self._emit("bound", "judge", 0, shown.may, shown.must, faulty.may)
        for term, score in enumerate(self._jet(stage.scores)):
            if score.node != Node("score", "float", (), (term,)):
                self._emit("modify", "set_score", term, score)
        self._pull_back()
        self.axes = axes_of(self.graph.nodes)
        self._hoist()

    def reads(self, op: str, *names: str) -> bool:
        """Whether these routines depend on such a node, if only through a table."""
        results = [x.place for name in names for x in _values(self.by_name[name])]
        return any(self.graph.nodes[x].op == op for x in needed(self.graph.nodes, results))

    def is_hoisted_from(self, routine: Routine, place: int) -> bool:
        axis = self.axes[place]
        if not self.graph.nodes[place].operands or axis in (routine.axis, "pair"):
            return False
        return routine.axis == "pair" or axis == "head"

    def places_in(self, routine: Routine) -> list[int]:
        """What a routine computes or reads from a table, in order."""
        live = {value.place for value in _values(routine)}
        for place in reversed(range(max(live, default=0) + 1)):
            if place in live and not self.is_hoisted_from(routine, place):
                live.update(self.graph.nodes[place].operands)
        return sorted(live)

    def _value(self, place: int | None, default: bool | float) -> Value:
        return self.graph.literal(default) if place is None else Value(self.graph, place)

    def _jet(self, places: Jet) -> list[Value]:
        return [self._value(place, 0.0) for place in places]

    def _lower_loads(self) -> list[Value]:
        """Each node again, with its offsets as nodes, so that each is hoisted on its own."""
        lowered: list[Value] = []
        for node in list(self.graph.nodes):
            operands = [lowered[x] for x in node.operands]
            if node.op == "load":
                operands = [self._offset(operands, *map(int, node.constants))]
                node = node._replace(op="element")
            lowered.append(self.graph.add(node._replace(operands=tuple(x.place for x in operands))))
        return lowered

    def _offset(self, indices: list[Value], tensor: int, term: int) -> Value:
        offsets = (
            self.graph.add(Node("offset", "int", (index.place,), (tensor, term, axis)))
            for axis, index in enumerate(indices)
        )
        return sum(offsets, self.graph.literal(0))

    def _lower(self, value: Value) -> Value:
        """A node that was added after the loads were lowered stays as it is."""
        return self._lowered[value.place] if value.place < len(self._lowered) else value

    def _emit(self, name: str, action: Action, target: int, *values: Value) -> None:
        self.by_name[name].effects.append(Effect(action, target, tuple(map(self._lower, values))))

    def _new_table(self, axis: Axis, action: Action, *contents: Value) -> int:
        table = len(self.table_axes)
        self.table_axes.append(axis)
        self._emit(f"tabulate_{axis}", action, table, *contents)
        return table

    def _pull_back(self) -> None:
        for term in range(len(self.stage.slope)):
            d_raw = self._times_d_scores(self.stage.slope, term)
            if d_raw.node != Node("d_score", "float", (), (term,)):
                self._emit("pull_back", "set_d_score", term, d_raw)
        axes = axes_of(self.graph.nodes)
        for place, factor in self.stage.gradients:
            load = self.graph.nodes[place]
            indices, tensor = [self._lowered[x] for x in load.operands], int(load.constants[0])
            self._add_gradient(
                axes[self._lowered[place].place],
                tensor,
                self._offset(indices, tensor, GRADIENT),
                self._times_d_scores(factor, len(factor) - 1),
            )

    def _times_d_scores(self, factor: Jet, term: int) -> Value:
        """One term of dS * factor, which is zero at a pair without weight as dS is."""
        factors = [self._lower(x) for x in self._jet(factor)]

        def times_d_score(part: int, other: Value) -> Value:
            d_score = self.graph.leaf("d_score", "float", part)
            return (apply("to_double", d_score) if other.kind == "double" else d_score) * other

        products = (
            times_d_score(part, factors[term ^ part])
            for part in range(term + 1)
            if part & term == part
        )
        total = sum(products, self.graph.literal(0.0))
        if total.node.op == "d_score":
            return total
        return where(apply("not_equal", self.graph.leaf("weight", "float"), 0), total, 0)

    def _add_gradient(self, axis: Axis, tensor: int, offset: Value, gradient: Value) -> None:
        if axis == "pair":
            return self._emit("pull_back", "scatter", tensor, offset, gradient)
        # A row's sum gathers in one vector, which is emptied when the row ends.
        axis = "key" if axis == "head" else axis
        table = self._new_table("head" if axis == "query" else axis, "clear")
        total = self.graph.leaf("sum", "float", table)
        self._emit("pull_back", "add", table, gradient)
        self._emit(f"scatter_{axis}", "scatter", tensor, offset, total)
        if axis == "query":
            self._emit("scatter_query", "clear", table)

    def _hoist(self) -> None:
        """A routine reads only the tables of routines that are listed before it."""
        for routine in reversed(self.by_name.values()):
            for place in self.places_in(routine):
                if self.is_hoisted_from(routine, place) and place not in self.tables:
                    contents = Value(self.graph, place)
                    self.tables[place] = self._new_table(self.axes[place], "set", contents)


def _values(routine: Routine) -> list[Value]:
    return [value for effect in routine.effects for value in effect.values]
