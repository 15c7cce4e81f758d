"""Along which axis each value of a program varies.

One that varies along a single axis is computed once for each position there, rather than for each
pair. So `table[h, bucket(i - j)]` becomes a table by diagonals, of which a row reads one contiguous
run, and its gradient is summed by diagonals before it is scattered.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from ..._mods.program import Node

Axis = Literal["head", "query", "key", "diagonal", "pair"]
_LEAVES: dict[str, Axis] = {
    **dict.fromkeys(("batch", "head", "argument", "literal", "size"), "head"),
    "query": "query",
    "key": "key",
}
_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negate": (-1,)}


def axes_of(nodes: Sequence[Node]) -> list[Axis]:
    axes: list[Axis] = []
    # For an integer a * query + b * key + a constant, (a, b). That holds even if it wraps.
    slopes: dict[int, tuple[int, int]] = {}
    for place, node in enumerate(nodes):
        axis = _joined(node, axes)
        if axis == "head" or node.op in ("query", "key"):
            slopes[place] = int(axis == "query"), int(axis == "key")
        elif node.op in _SIGNS and all(x in slopes for x in node.operands):
            terms = list(zip(_SIGNS[node.op], node.operands, strict=True))
            a, b = (sum(sign * slopes[x][side] for sign, x in terms) for side in range(2))
            slopes[place] = a, b
            axis = "diagonal" if a == -b else axis
        axes.append(axis)
    return axes


def _joined(node: Node, earlier: Sequence[Axis]) -> Axis:
    if not node.operands:
        return _LEAVES.get(node.op, "pair")
    axes = {earlier[x] for x in node.operands} - {"head"}
    return "pair" if len(axes) > 1 else axes.pop() if axes else "head"
