"""Turns a recording's steps into a program, with torch's rules for dtypes.

Integers are computed in 64 bits, and floats in the accumulation dtype unless they are float64. Each
result is then wrapped or rounded to the dtype that torch gives it. Only what depends on the score
is never rounded to a half type, since the last bit of a score differs from kernel to kernel.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ..program import (
    MOST_NODES,
    OPERATIONS,
    POSITIONS,
    Graph,
    Kind,
    Node,
    Program,
    Value,
    apply,
    depending_on,
    pruned,
)
from . import vocabulary
from .formulas import CONDITIONS, FORMULAS
from .reductions import REDUCTIONS, pick
from .vocabulary import Reference, Step, refusal

_TAKES_BOOLS = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", *CONDITIONS)
# Their result is a value of their operands' dtype already.
_NEVER_ROUND = (
    *("minimum", "maximum", "min", "max", "clamp", "clamp_min", "clamp_max", "relu", "sign"),
    *("floor", "ceil", "trunc", "round", "positive", *CONDITIONS, *vocabulary.LIKE_THE_FIRST),
)
# Beside a half type, torch takes their Python numbers in float32.
_WIDEN_NUMBERS = ("mul", "div", "floor_divide", "lerp", "leaky_relu", "elu", "softplus")
# Earlier releases wrap a bound that a narrow integer cannot hold, such as -1 for uint8.
_KEEP_INTEGERS = ("clamp", "clamp_min", "clamp_max") if torch.__version__ >= "2.16" else ()
_HALF_ROUNDINGS = {torch.float16: "round_to_float16", torch.bfloat16: "round_to_bfloat16"}


class Translation(NamedTuple):
    text: str | None  # None if the functions change nothing
    tensors: tuple[int, ...]  # the recording's position of each tensor that the program loads
    reads_batch: bool


class _Typed(NamedTuple):
    value: Value
    dtype: torch.dtype


@lru_cache(maxsize=256)
def translate(
    steps: tuple[Step, ...],
    results: tuple[Reference | None, Reference | None],
    float_dtype: torch.dtype,
    default_dtype: torch.dtype,
) -> Translation:
    translator = _Translator(float_dtype, default_dtype)
    for step in steps:
        translator.add(step)
    score, condition = results
    mask = None if condition is None else translator.typed(condition)
    if mask is not None and mask.dtype is not torch.bool:
        raise TypeError(f"mask_mod must return a bool tensor, got {mask.dtype}")
    modified = None if score is None else translator.value_in(float_dtype, score)
    return _finished(
        translator.graph,
        None if modified is None or modified.node.op == "score" else modified.place,
        None if mask is None or mask.value.is_literal(True) else mask.value.place,
    )


def _finished(graph: Graph, score: int | None, mask: int | None) -> Translation:
    nodes, moved = pruned(graph.nodes, [place for place in (score, mask) if place is not None])
    if len(nodes) > MOST_NODES:
        raise ValueError(
            f"score_mod and mask_mod may come to {MOST_NODES} operations, got {len(nodes)}"
        )
    tensors = sorted({int(node.constants[0]) for node in nodes if node.op == "load"})
    nodes = tuple(
        n._replace(constants=(tensors.index(int(n.constants[0])), 0)) if n.op == "load" else n
        for n in nodes
    )
    program = Program(nodes, *(None if place is None else moved[place] for place in (score, mask)))
    return Translation(program.text() if nodes else None, tuple(tensors), program.uses("batch"))


class _Translator:
    def __init__(self, float_dtype: torch.dtype, default_dtype: torch.dtype) -> None:
        self.graph, self.float_dtype, self.default_dtype = Graph(), float_dtype, default_dtype
        self.values: list[_Typed] = []

    def add(self, step: Step) -> None:
        name, dtype, positional, _ = step
        if name == "score":
            value = self.graph.leaf("score", "float", 0)
        elif name in POSITIONS:
            value = self.graph.leaf(name, "int")
            if positional and positional[0][0] == "int":
                value = value + self.typed(positional[0]).value
            elif positional:  # a table of positions
                value = self._load(positional[0], _Typed(value, dtype))
        elif name == "index":
            value = self._load(positional[0], *map(self.typed, positional[1:]))
        elif name == "pick":
            index, *elements = map(self.typed, positional)
            value = pick(_as_index(index), *(element.value for element in elements))
        elif name in vocabulary.CONVERSIONS:
            value = self.value_in(dtype, positional[0])
        else:
            value = self._operation(step)
        self.values.append(_Typed(value, dtype))

    def typed(self, reference: Reference) -> _Typed:
        what, which, dtype = reference
        if what == "step":
            return self.values[which]
        if what == "int":
            return _Typed(self.graph.leaf("argument", "int", which), torch.int64)
        if what == "literal":
            return _Typed(self.graph.literal(which), torch.int64)
        if what == "float":
            return _Typed(self._python_float(which, torch.float64), torch.float64)
        if dtype is None:
            return _Typed(self.graph.literal(bool(which)), torch.bool)
        return _Typed(self._load(reference), dtype)

    def value_in(self, dtype: torch.dtype, reference: Reference) -> Value:
        what, which, _ = reference
        if what == "float" and dtype.is_floating_point:  # with no float64, which a device may lack
            return self._narrowed(self._python_float(which, dtype), dtype)
        return self._cast(self.typed(reference), dtype)

    def _python_float(self, which: int | Reference, dtype: torch.dtype) -> Value:
        if isinstance(which, int):
            return self.graph.leaf("argument", self._kind(dtype), which)
        return self._load((*which[:2], dtype))

    def _kind(self, dtype: torch.dtype) -> Kind:
        if dtype.is_complex or dtype is torch.uint64:
            raise refusal(f"a tensor of {dtype}")
        if not dtype.is_floating_point:
            return "bool" if dtype is torch.bool else "int"
        return "double" if dtype.itemsize > self.float_dtype.itemsize else "float"

    def _cast(self, typed: _Typed, dtype: torch.dtype) -> Value:
        value, kind = typed.value, self._kind(dtype)
        if value.kind == "int" and kind == "bool" and value.node.op == "literal":
            return self.graph.literal(not value.is_literal(0))
        if kind == "bool":
            return value if value.kind == "bool" else apply("not_equal", value, 0)
        if value.kind == "bool" or (value.is_floating and kind == "int"):
            value = apply("to_int", value)
        if value.kind != kind:
            value = apply(f"to_{kind}", value)
        return value if _holds(dtype, typed.dtype) else self._narrowed(value, dtype)

    def _narrowed(self, value: Value, dtype: torch.dtype) -> Value:
        if value.is_floating:
            return self._rounded(value, dtype)
        if dtype.itemsize == 8:
            return value
        least, span = torch.iinfo(dtype).min, 2 ** (8 * dtype.itemsize)
        return ((value - least) & (span - 1)) + least

    def _rounded(self, value: Value, dtype: torch.dtype) -> Value:
        if dtype.itemsize == 1:
            raise refusal(f"a result in {dtype}")
        if dtype in _HALF_ROUNDINGS and value.place not in depending_on(self.graph.nodes, "score"):
            return apply(_HALF_ROUNDINGS[dtype], value)
        is_wide_enough = dtype is torch.float64 or self.float_dtype is torch.float32
        return value if is_wide_enough else apply("round_to_float32", value)

    def _load(self, table: Reference, *indices: _Typed) -> Value:
        what, position, dtype = table
        assert dtype is not None
        places = tuple(_as_index(index).place for index in indices)
        if what == "empty":  # every index is out of range, which fails where a division by 0 does
            zero = self.graph.literal(0)
            return self._cast(_Typed(apply("floor_divide", zero, zero), torch.int64), dtype)
        if what == "row":
            position, row = position
            places = (self.graph.literal(row).place, *places)
        return self.graph.add(Node("load", self._kind(dtype), places, (position, 0)))

    def _operation(self, step: Step) -> Value:
        name, dtype, positional, named = step
        common = self._operand_dtype(step)
        condition = CONDITIONS.get(name, ())

        def operand(key: int | str, reference: Reference) -> Any:
            if reference[0] == "constant" and not isinstance(reference[1], bool):
                return reference[1]
            if key in condition:
                typed = self.typed(reference)
                if typed.dtype is not torch.bool:
                    raise refusal(f"{name} with a condition of {typed.dtype}")
                return typed.value
            if reference[0] == "int" and name in _KEEP_INTEGERS and not common.is_floating_point:
                return self.typed(reference).value
            is_wide = reference[2] is None and common in _HALF_ROUNDINGS and name in _WIDEN_NUMBERS
            return self.value_in(torch.float32 if is_wide else common, reference)

        args = [operand(*pair) for pair in enumerate(positional)]
        kwargs = {key: operand(key, reference) for key, reference in named}
        first_new = len(self.graph.nodes)
        try:
            value = (FORMULAS.get(name) or REDUCTIONS[name])(*args, **kwargs)
        except (TypeError, AttributeError):
            keys = "".join(f", {key}=" for key in kwargs)
            raise refusal(f"{name} with {len(args)} positional arguments{keys}") from None
        for node in self.graph.nodes[first_new:]:
            kinds = tuple(x.kind for x in self.graph.operands(node))
            if node.op in OPERATIONS and kinds not in OPERATIONS[node.op].signatures:
                raise refusal(f"{name} on {common}")
        if value.kind != "bool" and dtype is torch.bool:
            return self._cast(_Typed(value, torch.int64), dtype)
        is_exact = value.kind == "bool" or name in _NEVER_ROUND
        return value if is_exact else self._narrowed(value, dtype)

    def _operand_dtype(self, step: Step) -> torch.dtype:
        name, dtype, positional, named = step
        if name.startswith("logical_"):
            return torch.bool
        if name in vocabulary.COMPARISONS or name in vocabulary.PREDICATES:
            references = [*positional, *(reference for _, reference in named)]
            tensors = [its for _, _, its in references if its is not None]
            has_float = any(what == "float" for what, _, _ in references)
            return vocabulary.promoted(tensors, True, has_float, self.default_dtype)
        return torch.int64 if dtype is torch.bool and name not in _TAKES_BOOLS else dtype


def _as_index(index: _Typed) -> Value:
    if index.value.kind != "int":
        raise refusal(f"an index of {index.dtype}")
    return index.value


def _holds(dtype: torch.dtype, source: torch.dtype) -> bool:
    """Whether every value of the source is one of this dtype already."""
    if source is torch.bool or dtype is source:
        return True
    if dtype.is_floating_point:
        return source.is_floating_point and source.itemsize < dtype.itemsize
    return not source.is_floating_point and vocabulary.common_dtype(dtype, source) is dtype
