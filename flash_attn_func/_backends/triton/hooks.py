"""Writes a stage as the hooks of kernels/mods.py, in source of our own names and parsed numbers.

Every value is 2-D, and has size 1 along an axis of the tile on which it does not vary.
"""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import triton
import triton.language as tl

from ..._mods.program import OPERATIONS, Jet, Node, Stage, needed
from .arguments import Program
from .captured import TERMS, Role, Source, Sources
from .kernels import mods, pointwise
from .spellings import spelling

_DTYPES = {"int": "tl.int64", "float": "tl.float32", "double": "tl.float64"}
_FROM_BITS = {
    "int": "{}",
    "float": "({}).to(tl.int32).to(tl.float32, bitcast=True)",
    "double": "({}).to(tl.float64, bitcast=True)",
}
_SCORE_TERMS = "z", "t_z"


class Numbering:
    """Places in `Captured`. A kernel's hooks share them, so the compiler can merge their loads."""

    def __init__(self) -> None:
        self._tensors: dict[Source, int] = {}
        self._integers: dict[Source, int] = {}

    def tensor(self, source: Source) -> str:
        return f"captured.tensors[{self._tensors.setdefault(source, len(self._tensors))}]"

    def integer(self, source: Source) -> str:
        return f"captured.integers[{self._integers.setdefault(source, len(self._integers))}]"

    def sources(self) -> Sources:
        return Sources(tuple(self._tensors), tuple(self._integers))


class Body:
    """The statements of one hook."""

    def __init__(self, stage: Stage, numbering: Numbering) -> None:
        self.stage, self._numbering, self._names = stage, numbering, dict[int, str]()
        self.lines = ["zero = tl.full((1, 1), 0, tl.int64)"]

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

    def element(self, load: Node, role: Role) -> tuple[str, str]:
        """The tensor and the offsets in it."""
        tensor, integer = int(load.constants[0]), self._numbering.integer
        indices = [f"at.batch // {integer(Source('sharing', tensor))}"]
        for axis, place in enumerate(load.operands, start=1):
            size = integer(Source("size", tensor, axis))
            indices.append(f"mods.within({self.value(place)}, zero + {size})")
        steps = (
            f"{index} * {integer(Source('stride', tensor, axis, role))}"
            for axis, index in enumerate(indices)
        )
        pointer = self._numbering.tensor(Source("tensor", tensor, role=role))
        return pointer, " + ".join(["zero", *steps])

    def _expression(self, node: Node) -> str:
        op, kind, operands, constants = node
        if op in OPERATIONS:
            text = spelling(op, self.stage.nodes[operands[0]].kind)
            return text.format(*map(self.value, operands))
        if op == "literal" and kind == "bool":
            return "zero == 0" if constants[0] else "zero != 0"
        if op == "literal":
            return f"tl.full((1, 1), {constants[0]!r}, {_DTYPES[kind]})"
        numbers = [int(constant) for constant in constants]
        if op == "load":
            pointer, offsets = self.element(node, TERMS[numbers[1]])
            stored = f"tl.load({pointer} + ({offsets}))"
            return f"{stored} != 0" if kind == "bool" else f"{stored}.to({_DTYPES[kind]})"
        if op == "score":
            return _SCORE_TERMS[numbers[0]]
        if op == "size":
            return f"zero + {self._numbering.integer(Source('size', numbers[0], numbers[1] + 1))}"
        if op == "argument":
            bits = self._numbering.integer(Source(kind, numbers[0]))
            return _FROM_BITS[kind].format(f"zero + {bits}")
        if op == "batch":
            return f"zero + tl.load({self._numbering.tensor(Source('sequence_ids'))} + at.sequence)"
        return {"head": "zero + at.head", "query": "at.query", "key": "at.key"}[op]


def _mask_mod(body: Body) -> str | None:
    return None if body.stage.visible is None else body.value(body.stage.visible)


def _score_mod(body: Body) -> str | None:
    if not body.stage.scores or (place := body.stage.scores[0]) is None:
        return None
    body.lines.append(f"y, _z = tl.broadcast({body.value(place)}, z)")
    return "y"


def _faulty_pairs(body: Body) -> str | None:
    return None if body.stage.fault is None else body.value(body.stage.fault)


def _tangent(body: Body) -> str | None:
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
        body.lines += ["if ADDS:", *additions]
    return result


# Each hook's first parameters, and what completes its body and gives its result, or else None if
# the stage has no use for it.
_WRITERS: dict[str, tuple[list[str], Callable[[Body], str | None]]] = {
    "mask_mod": ([], _mask_mod),
    "score_mod": (["z"], _score_mod),
    "faulty_pairs": (["z"], _faulty_pairs),
    "tangent": (["visible", "z", "t_z"], _tangent),
    "pullback": (
        ["visible", "z", "d_y", "ADDS: tl.constexpr"],
        lambda body: _pulled_back(body, ["d_y"]),
    ),
    "curvature": (
        ["visible", "z", "t_z", "d_y", "td_y", "ADDS: tl.constexpr"],
        lambda body: _pulled_back(body, ["d_y", "td_y"]),
    ),
}
# The hooks that each kernel calls. Passes that need the same of a kernel share its binaries.
_CALLED_BY = {
    "survey": ("mask_mod",),
    "forward": ("mask_mod", "score_mod", "faulty_pairs"),
    "tangent": ("mask_mod", "score_mod", "tangent"),
    "fused_tangent": ("mask_mod", "score_mod", "tangent"),
    "pullback": ("mask_mod", "score_mod", "tangent", "pullback", "curvature"),
}


@lru_cache(maxsize=1024)
def written(stage: Stage, kernel: str) -> tuple[Program, Sources]:
    """The hooks that this kernel calls, and what they expect to find captured."""
    numbering, functions = Numbering(), {}
    for name in _CALLED_BY[kernel]:
        parameters, write = _WRITERS[name]
        body = Body(stage, numbering)
        if result := write(body):
            lines = (*body.lines, f"return {result}")
            functions[name] = device_function(name, (*parameters, "at", "captured"), lines)
    return Program(**functions), numbering.sources()


@cache
def device_function(name: str, parameters: tuple[str, ...], lines: tuple[str, ...]) -> Any:
    source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines]) + "\n"
    file = f"<flash_attn_func {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for Triton
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "mods": mods, "pointwise": pointwise}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])
