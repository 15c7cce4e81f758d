"""All that one pass needs of a program, derivatives included, as one plain program.

With Z the scaled and soft-capped scores, and every product one of jets:

    S  = score_mod(Z), to which ALiBi and attn_mask are then added
    dZ = dS * slope
    the gradient of a captured tensor gains the last term of dS * factor, at each of its loads

A pair is hidden if `visible` is false, another option hides it, or term 0 of its score is -inf.
Every other value here may then be NaN, and must reach no result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from ..._problem import Problem, captured_position, named
from .graph import FLOATING, Graph, Node, Value, apply, depending_on, needed, pruned, where
from .operations import OPERATIONS
from .text import read_program

Jet = tuple[int | None, ...]  # the place of each term; None is zero
FAULT = "score_mod or mask_mod indexes a captured tensor out of range, or divides an integer by 0"


class LoadGradient(NamedTuple):
    load: int  # the place of the load, whose operands say where the gradient goes
    factor: Jet  # of the load's kind


class Stage(NamedTuple):
    """Hashable, and the same for calls that differ only in their numbers and tensors."""

    nodes: tuple[Node, ...]
    visible: int | None  # None without a mask_mod. It does not depend on the score.
    # In a forward pass that can have one: the pair's result rests on a bad index or divisor. That
    # is the error FAULT if `visible` holds and no other option hides the pair, whatever its score.
    fault: int | None
    scores: Jet  # empty without a score_mod
    slope: Jet  # empty without a score_mod or without cotangents
    gradients: tuple[LoadGradient, ...]  # of the captured tensors in `problem.needs`
    fault_needs_scores: bool = False  # as when an index is computed from the score


def stage_of(problem: Problem) -> Stage:
    assert problem.options.program is not None
    moving = [
        (position, term)
        for term, x in enumerate(problem.inputs[1:], 1)
        for position in _captured_among(named(x))
    ]
    return derive_stage(
        problem.options.program,
        len(problem.inputs),
        frozenset(moving),
        frozenset(_captured_among(problem.needs)) if problem.cotangents else None,
    )


def _captured_among(names: Iterable[str]) -> list[int]:
    return [position for position in map(captured_position, names) if position is not None]


@lru_cache(maxsize=256)
def derive_stage(
    text: str, terms: int, moving: frozenset[tuple[int, int]], needs: frozenset[int] | None
) -> Stage:
    """`moving` has each (tensor, term) that is not zero. `needs` is None without cotangents."""
    program = read_program(text)
    graph = Graph(program.nodes)
    visible = None if program.mask is None else Value(graph, program.mask)
    fault = graph.literal(False)
    if terms == 1 and needs is None:  # every other pass follows a forward one
        doubts = _doubts(graph)
        for place in (program.score, program.mask):
            fault |= False if place is None else doubts[place]
        if visible is not None:
            visible |= doubts[visible.place]

    values, loads = [], []
    if program.score is not None:
        values = [Value(graph, program.score)]
    if values and needs is not None:
        loads = [
            place
            for place in needed(graph.nodes, [values[0].place])
            if graph.nodes[place].op == "load" and graph.nodes[place].constants[0] in needs
        ]
        sources = [Node("score", "float", (), (0,)), *(graph.nodes[place] for place in loads)]
        values += [_partial(values[0], source) for source in sources]
    jets = _jets(graph, values, terms, moving)

    everything = [visible, fault, *(term for jet in jets for term in jet)]
    wanted = [x.place for x in everything if x is not None and not x.is_literal(0)]
    nodes, moved = pruned(
        graph.nodes, wanted + loads + [x.place for x in (visible, *values[:1]) if x]
    )

    def place_of(value: Value) -> int | None:
        return None if value.is_literal(0) else moved[value.place]

    scores, slope, *factors = [tuple(map(place_of, jet)) for jet in jets] + [()] * (2 - len(jets))
    if scores:
        scores = (moved[values[0].place], *scores[1:])
    gradients = [
        LoadGradient(moved[load], factor)
        for load, factor in zip(loads, factors, strict=True)
        if factor != (None,) * terms
    ]
    visible_place = None if visible is None else moved[visible.place]
    is_scored = place_of(fault) in depending_on(nodes, "score")
    return Stage(nodes, visible_place, place_of(fault), scores, slope, tuple(gradients), is_scored)


def _tangents(values: Sequence[Value], seed: Callable[[Node], Value | None]) -> list[Value]:
    """Forward mode. `seed` gives a node's tangent, or None to derive it from its operands'."""
    if not values:
        return []
    graph = values[0].graph
    tangents: dict[int, Value] = {}
    for place in needed(graph.nodes, [value.place for value in values]):
        node = graph.nodes[place]
        tangents[place] = graph.literal(0.0, node.kind)
        if node.kind not in FLOATING:
            continue
        if (seeded := seed(node)) is not None:
            tangents[place] = seeded
        elif node.op in OPERATIONS:
            rule, given = OPERATIONS[node.op].tangent, [tangents[x] for x in node.operands]
            if rule is not None and not all(tangent.is_literal(0) for tangent in given):
                tangents[place] = rule(Value(graph, place), *graph.operands(node), *given)
    return [tangents[value.place] for value in values]


def _partial(value: Value, source: Node) -> Value:
    """It has the source's kind."""
    graph = value.graph

    def seed(node: Node) -> Value | None:
        if node == source or (source.kind, node.kind) == ("double", "float"):
            return graph.literal(node == source, node.kind)
        return None

    if source.kind == value.kind:
        return _tangents([value], seed)[0]
    # A float may not hold the slope in a double. So split each path where it first meets a float.
    total = graph.literal(0.0, "double")
    for node in [graph.nodes[place] for place in needed(graph.nodes, [value.place])]:
        if node.op == "to_float" and (wide := graph.operands(node)[0]).kind == "double":
            before = _partial(wide, source)
            if not before.is_literal(0):
                total += apply("times", before, apply("to_double", _partial(value, node)))
    return total


def _jets(
    graph: Graph, values: list[Value], terms: int, moving: frozenset[tuple[int, int]]
) -> list[list[Value]]:
    """Each direction in turn doubles the terms: term s + bit is the tangent of term s."""
    by_term = [values]
    while (bit := len(by_term)) < terms:

        def next_term(source: Node, bit: int = bit) -> Value | None:
            if source.op not in ("score", "load"):
                return None
            *tensor, term = source.constants
            constants = (*tensor, term + bit)
            if source.op == "load" and constants not in moving:
                return graph.literal(0.0, source.kind)
            return graph.add(source._replace(constants=constants))

        by_term += [_tangents(term, next_term) for term in by_term]
    return [list(jet) for jet in zip(*by_term, strict=True)]


def _doubts(graph: Graph) -> list[Value]:
    """For each node, whether its value rests on an index out of range or a division by 0.

    Nothing that depends on the score clears a doubt, so that as a rule a kernel can ask beforehand.
    """
    doubts: list[Value] = []
    scored = depending_on(graph.nodes, "score")
    for node in list(graph.nodes):
        operands = graph.operands(node)
        doubt = reduce(or_, [doubts[x] for x in node.operands], graph.literal(False))
        if node.op == "load":
            for axis, index in enumerate(operands):
                size = graph.leaf("size", "int", node.constants[0], axis)
                doubt |= (index < -size) | (index >= size)
        elif node.op in ("floor_divide", "remainder"):
            doubt |= apply("equal", operands[1], 0)
        elif node.op == "where" and node.operands[0] not in scored:
            condition, chosen, otherwise = (doubts[x] for x in node.operands)
            doubt = condition | where(operands[0], chosen, otherwise)
        elif not doubt.is_literal(False):
            for operand in operands:
                doubt &= doubts[operand.place] | ~_settles(node, operand, scored)
        doubts.append(doubt)
    return doubts


def _settles(node: Node, operand: Value, scored: set[int]) -> Value:
    """Whether this operand alone decides the node's value."""
    if node.op in ("and", "or") and node.kind == "bool" and operand.place not in scored:
        return operand if node.op == "or" else ~operand
    if node.op == "add" and operand.is_floating and _unconverted(operand).node.op == "where":
        return _is_minus_infinity(operand, scored)
    return operand.graph.literal(False)


def _unconverted(value: Value) -> Value:
    if value.node.op.startswith(("to_", "round_to_")):
        (operand,) = value.graph.operands(value.node)
        return _unconverted(operand) if operand.is_floating else value
    return value


def _is_minus_infinity(value: Value, scored: set[int]) -> Value:
    value = _unconverted(value)
    if value.place not in scored:
        return (value < 0) & apply("equal", value * 0.5, value)
    if value.node.op != "where" or value.node.operands[0] in scored:
        return value.graph.literal(False)
    condition, *branches = value.graph.operands(value.node)
    return where(condition, *(_is_minus_infinity(branch, scored) for branch in branches))
