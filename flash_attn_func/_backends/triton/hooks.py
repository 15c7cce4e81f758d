"""Writes a stage as the hooks of kernels/mods.py, in source of our own names and parsed numbers.

Every value is 2-D, and has size 1 along an axis of the tile on which it does not vary.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._mods.program import OPERATIONS, Jet, Node, Stage, needed
from . import captured
from .spellings import spelling

_DTYPES = {"int": "tl.int64", "float": "tl.float32", "double": "tl.float64"}
_FROM_BITS = {
    "int": "{}",
    "float": "({}).to(tl.int32).to(tl.float32, bitcast=True)",
    "double": "({}).to(tl.float64, bitcast=True)",
}
_SCORE_TERMS = "z", "t_z"


class Body:
    """The statements of one hook. `tile` names a parameter that has the tile's shape."""

    def __init__(self, stage: Stage, tile: str) -> None:
        self.stage, self._names = stage, dict[int, str]()
        self.arguments: dict[str, str] = {}  # the kernel's that it reads, and their annotations
        self.lines = [
            "zero = tl.full((1, 1), 0, tl.int64)",
            f"query, key = mods.positions({tile}, first, token, BY_KEY)",
        ]

    def value(self, place: int) -> str:
        """The name of this node, after whatever statements it still needs."""
        if place not in self._names:
            for step in needed(self.stage.nodes, [place]):
                if step not in self._names:
                    name = f"x{len(self._names)}"
                    self.lines.append(f"{name} = {self._expression(self.stage.nodes[step])}")
                    self._names[step] = name
        return self._names[place]

    def last_term(self, cotangents: Sequence[str], jet: Jet) -> str:
        """Of the product of two jets, of one or two terms."""
        pairs = zip(reversed(cotangents), jet, strict=False)
        terms = [f"{name} * {self.value(place)}" for name, place in pairs if place is not None]
        return " + ".join(terms) or "0.0"

    def element(self, load: Node, role: captured.Role) -> tuple[str, str]:
        """The tensor and the offsets in it."""
        tensor = int(load.constants[0])
        indices = [f"batch // {self._integer(captured.sharing_name(tensor))}"]
        for axis, place in enumerate(load.operands):
            size = self._integer(captured.size_name(tensor, axis))
            indices.append(f"mods.within({self.value(place)}, zero + {size})")
        steps = (
            f"{index} * {self._integer(captured.stride_name(tensor, role, axis))}"
            for axis, index in enumerate(indices)
        )
        pointer = self._argument(captured.tensor_name(tensor, role), "tl.tensor")
        return pointer, " + ".join(["zero", *steps])

    def _expression(self, node: Node) -> str:
        op, kind, operands, constants = node
        if op in OPERATIONS:
            text = spelling(op, self.stage.nodes[operands[0]].kind)
            return text.format(*map(self.value, operands))
        if op == "literal" and kind == "bool":  # Triton 3.2's interpreter cannot fill with False
            return "zero == 0" if constants[0] else "zero != 0"
        if op == "literal":
            return f"tl.full((1, 1), {constants[0]!r}, {_DTYPES[kind]})"
        numbers = [int(constant) for constant in constants]
        if op == "load":
            pointer, offsets = self.element(node, captured.TERMS[numbers[1]])
            stored = f"tl.load({pointer} + ({offsets}))"
            return f"{stored} != 0" if kind == "bool" else f"{stored}.to({_DTYPES[kind]})"
        if op == "score":
            return _SCORE_TERMS[numbers[0]]
        if op == "size":
            return f"zero + {self._integer(captured.size_name(*numbers))}"
        if op == "argument":
            name = self._integer(captured.number_name(kind, numbers[0]))
            return _FROM_BITS[kind].format(f"zero + {name}")
        if op == "batch":
            ids = self._argument(captured.SEQUENCE_IDS, "tl.tensor")
            return f"zero + tl.load({ids} + sequence)"
        return {"head": "zero + head", "query": "query", "key": "key"}[op]

    def _integer(self, name: str) -> str:
        return self._argument(name, "tl.int64")

    def _argument(self, name: str, annotation: str) -> str:
        self.arguments[name] = annotation
        return name


def _mask_mod(body: Body) -> str | None:
    place = body.stage.visible
    return None if place is None else f"visible & {body.value(place)}"


def _score_mod(body: Body) -> str | None:
    if not body.stage.scores or (place := body.stage.scores[0]) is None:
        return None
    body.lines.append(f"y, _z = tl.broadcast({body.value(place)}, z)")
    return "y"


def _faulty_pairs(body: Body) -> str | None:
    place = body.stage.fault
    return None if place is None else f"visible & {body.value(place)}"


def _mod_tangent(body: Body) -> str | None:
    if len(body.stage.scores) < 2:
        return None
    place = body.stage.scores[1]
    return f"tl.where(visible, {'0.0' if place is None else body.value(place)}, 0.0)"


def _pulled_back(body: Body, cotangents: Sequence[str]) -> str | None:
    stage = body.stage
    if len(stage.slope) < len(cotangents):
        return None
    result = f"tl.where(visible, {body.last_term(cotangents, stage.slope)}, 0.0)"
    additions = []
    for load, factor in stage.gradients:
        pointer, offsets = body.element(stage.nodes[load], "gradient")
        terms = body.last_term(cotangents, factor)
        additions.append(f"    mods.scatter_add({pointer}, {offsets}, {terms}, visible)")
    if additions:
        body.lines += ["if TO_CAPTURED:", *additions]
    return result


# Each completes a body and gives its result, or None if the stage has no use for the hook.
WRITERS: dict[str, Callable[[Body], str | None]] = {
    "mask_mod": _mask_mod,
    "score_mod": _score_mod,
    "faulty_pairs": _faulty_pairs,
    "mod_tangent": _mod_tangent,
    "mod_pullback": lambda body: _pulled_back(body, ["d_y"]),
    "mod_curvature": lambda body: _pulled_back(body, ["d_y", "td_y"]),
}
