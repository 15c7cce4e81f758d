"""A recorded `score_mod` and `mask_mod`, and the text in which they cross an operator.

Saved programs hold that text, so its form only ever gains operations. Nothing executes it: reading
it gives nodes whose names are in our tables and whose constants are numbers, or an error.

    score=3 mask=;score float/0;head int;load float 1/0 0;add float 0 2
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple, cast

from .graph import FLOATING, Kind, Node, Number, needed, result_kind
from .operations import OPERATIONS

POSITIONS = ("batch", "head", "query", "key")
MOST_NODES, MOST_TENSORS, MOST_AXES = 1024, 32, 6
_NUMBER_TYPES: dict[str, type] = {"bool": bool, "int": int, "float": float, "double": float}


class Program(NamedTuple):
    nodes: tuple[Node, ...]
    score: int | None  # the place of score_mod's result
    mask: int | None  # and of mask_mod's, which does not depend on the score

    def uses(self, op: str) -> bool:
        return any(node.op == op for node in self.nodes)

    def text(self) -> str:
        score, mask = ("" if place is None else place for place in (self.score, self.mask))
        return ";".join([f"score={score} mask={mask}", *map(node_text, self.nodes)])


def node_text(node: Node) -> str:
    head = " ".join([node.op, node.kind, *map(str, node.operands)])
    constants = (c if isinstance(c, float) else int(c) for c in node.constants)
    return f"{head}/{' '.join(map(repr, constants))}" if node.constants else head


@lru_cache(maxsize=256)
def read_program(text: str) -> Program:
    try:
        results, *lines = text.split(";")
        nodes: list[Node] = []
        for line in lines:
            nodes.append(_read_node(line, nodes))
        places = dict(result.split("=") for result in results.split())
        score, mask = (int(places[name]) if places[name] else None for name in ("score", "mask"))
        program = Program(tuple(nodes), score, mask)
        _check_results(program)
    except (ValueError, LookupError) as error:
        raise ValueError(f"program is malformed ({error!r}), got {text[:200]!r}") from None
    return program


def _read_node(line: str, earlier: list[Node]) -> Node:
    head, _, tail = line.partition("/")
    op, kind, *places = head.split()
    number_type = _NUMBER_TYPES[kind]
    constants: tuple[Number, ...]
    if op == "literal":
        constants = (float(tail) if kind in FLOATING else number_type(int(tail)),)
    else:
        constants = tuple(map(int, tail.split()))
    node = Node(op, cast(Kind, kind), tuple(map(int, places)), constants)
    if min(node.operands, default=0) < 0 or not _is_well_formed(node, earlier):
        raise ValueError(line)
    return node


def _is_well_formed(node: Node, earlier: list[Node]) -> bool:
    op, kind, operands, constants = node
    kinds = tuple(earlier[place].kind for place in operands)
    if op in OPERATIONS:
        return (
            not constants and kinds in OPERATIONS[op].signatures and kind == result_kind(op, kinds)
        )
    if op == "load":
        tensor, term = constants
        return (
            0 <= tensor < MOST_TENSORS
            and term == 0
            and kinds == ("int",) * min(len(kinds), MOST_AXES)
        )
    if operands:
        return False
    if op == "literal":
        (number,) = constants
        return math.isfinite(number) if kind in FLOATING else -(2**63) <= number < 2**63
    if op == "argument":
        return kind != "bool" and len(constants) == 1 and constants[0] >= 0
    return node == Node("score", "float", (), (0,)) or (op in POSITIONS and node == Node(op, "int"))


def _check_results(program: Program) -> None:
    if len(program.nodes) > MOST_NODES:
        raise ValueError(f"more than {MOST_NODES} operations")
    for place, kind in ((program.score, "float"), (program.mask, "bool")):
        if place is not None and (place < 0 or program.nodes[place].kind != kind):
            raise ValueError(f"result {place}")
    in_mask = needed(program.nodes, [] if program.mask is None else [program.mask])
    if any(program.nodes[place].op == "score" for place in in_mask):
        raise ValueError("the mask depends on the score")
