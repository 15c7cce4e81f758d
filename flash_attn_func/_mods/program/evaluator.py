"""Evaluates a program in torch operations, on many pairs at once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..._problem import Problem, captured_name, named
from .graph import Node, needed
from .operands import dtypes_of_kinds, numbers_for
from .operations import OPERATIONS
from .stage import stage_of
from .text import POSITIONS

Pairs = TypeVar("Pairs")


class Evaluator(ABC, Generic[Pairs]):
    """For one pass. A subclass says how some `Pairs` of it become tensors.

    Each value broadcasts to (batch, heads, queries, keys), with size 1 where it does not vary.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.stage = problem, stage_of(problem)
        self._dtypes = dtypes_of_kinds(problem.q.dtype)
        self._inputs = [named(term) for term in problem.inputs]
        self._constants = {
            node: self.constant(self._number(node), self._dtypes[node.kind])
            for node in self.stage.nodes
            if node.op in ("literal", "size", "argument")
        }

    @abstractmethod
    def constant(self, number: float, dtype: torch.dtype) -> Tensor:
        """The number may be one that the dtype rounds to infinity."""

    @abstractmethod
    def position(self, name: str, pairs: Pairs) -> Tensor:
        """b, h, q_idx or kv_idx, by its name in POSITIONS."""

    @abstractmethod
    def load(self, captured: Tensor, indices: Sequence[Tensor], pairs: Pairs) -> Tensor:
        """The tensor has a batch axis before those of the indices, which may be out of range."""

    def operation(self, node: Node) -> Callable[..., Tensor]:
        return OPERATIONS[node.op].meaning

    def values(
        self, places: Iterable[int | None], pairs: Pairs, scores: Sequence[Tensor | None] = ()
    ) -> list[Tensor | None]:
        """The value at each place that is not None. They may alias one another, or `scores`."""
        nodes, places = self.stage.nodes, list(places)
        wanted = {place for place in places if place is not None}
        order = needed(nodes, wanted)
        last_use = {operand: place for place in order for operand in nodes[place].operands}
        values: dict[int, Tensor] = {}
        for place in order:
            node = nodes[place]
            value = self._value(node, [values[x] for x in node.operands], pairs, scores)
            dtype = self._dtypes[node.kind]
            values[place] = value if value.dtype is dtype else value.to(dtype)
            for operand in set(node.operands) - wanted:
                if last_use[operand] == place:
                    del values[operand]
        return [None if place is None else values[place] for place in places]

    def _value(
        self, node: Node, operands: list[Tensor], pairs: Pairs, scores: Sequence[Tensor | None]
    ) -> Tensor:
        if node.op in OPERATIONS:
            return self.operation(node)(*operands)
        if node.op in POSITIONS:
            return self.position(node.op, pairs)
        if node.op == "load":
            position, term = map(int, node.constants)
            return self.load(self._inputs[term][captured_name(position)], operands, pairs)
        if node.op == "score":
            score = scores[int(node.constants[0])]
            return self.constant(0.0, self._dtypes["float"]) if score is None else score
        return self._constants[node]

    def _number(self, node: Node) -> float:
        if node.op == "literal":
            return node.constants[0]
        if node.op == "argument":
            return numbers_for(node.kind, self.problem)[int(node.constants[0])]
        position, axis = map(int, node.constants)
        return self._inputs[0][captured_name(position)].shape[1 + axis]
