"""Evaluates a program on a tile of a dense problem, in torch ops.

Each value broadcasts to (batch, heads, rows, keys), with size 1 where it does not vary.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..._mods.program import OPERATIONS, Node, needed, stage_of
from ..._mods.program.operands import dtypes_of_kinds, numbers_for
from ..._problem import Problem, captured_name, named, present
from ..scatter import add_rows, flat_index

_ONE = (1, 1, 1, 1)


class ProgramOnTiles:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.stage = problem, stage_of(problem)
        self.device = problem.q.device
        self.dtypes = dtypes_of_kinds(problem.q.dtype)
        self.inputs = [named(term) for term in problem.inputs]
        self.numbers = {
            node: torch.full(_ONE, number, dtype=self.dtypes[node.kind], device=self.device)
            for node in self.stage.nodes
            if (number := self._number(node)) is not None
        }

    def visible(self, batch: slice, heads: slice, rows: slice, keys: slice | Tensor) -> Tensor:
        assert self.stage.visible is not None
        tile = Evaluation(self, batch, heads, rows, keys)
        return tile.values([self.stage.visible])[self.stage.visible]

    def _number(self, node: Node) -> float | None:
        constants = node.constants
        if node.op == "literal":
            return constants[0]
        if node.op == "size":
            return self.inputs[0][captured_name(int(constants[0]))].shape[1 + int(constants[1])]
        if node.op != "argument":
            return None
        number = numbers_for(node.kind, self.problem)[int(constants[0])]
        if node.kind == "int":
            return number
        # torch.full refuses a number that its dtype would round to infinity.
        return torch.tensor(number, dtype=torch.float64).to(self.dtypes[node.kind]).item()


class Evaluation:
    def __init__(
        self, program: ProgramOnTiles, batch: slice, heads: slice, rows: slice, keys: slice | Tensor
    ) -> None:
        self.program, self.problem = program, program.problem
        self.batch, self.heads, self.rows, self.keys = batch, heads, rows, keys

    def values(
        self, places: Iterable[int], scores: Sequence[Tensor | None] = ()
    ) -> dict[int, Tensor]:
        """The values at these places. They may alias one another, or `scores`."""
        nodes, wanted = self.program.stage.nodes, set(places)
        order = needed(nodes, wanted)
        last_use = {operand: place for place in order for operand in nodes[place].operands}
        values: dict[int, Tensor] = {}
        for place in order:
            node = nodes[place]
            value = self._value(node, [values[x] for x in node.operands], scores)
            values[place] = value.to(self.program.dtypes[node.kind])
            for operand in set(node.operands) - wanted:
                if last_use[operand] == place:
                    del values[operand]
        return values

    def add_at_load(self, total: Tensor, indices: Sequence[Tensor], gradient: Tensor) -> None:
        """Add each pair's gradient to the element of a contiguous tensor that the pair loaded."""
        flat = flat_index(total.shape, self._safe_index(total, indices))
        summed = gradient.sum_to_size(flat.shape).to(total.dtype)
        add_rows(total.view(-1), flat.flatten(), summed.flatten())

    def _value(self, node: Node, operands: list[Tensor], scores: Sequence[Tensor | None]) -> Tensor:
        if node.op in OPERATIONS:
            return OPERATIONS[node.op].meaning(*operands)
        if node.op == "load":
            position, term = map(int, node.constants)
            tensor = self.program.inputs[term][captured_name(position)]
            return tensor[self._safe_index(tensor, operands)]
        if node.op == "score":
            score = scores[int(node.constants[0])]
            return torch.zeros(_ONE, device=self.program.device) if score is None else score
        if node.op == "batch":
            return present(self.problem.layout.sequence_ids)[self.batch, :, None, None]
        if node.op == "head":
            return self._range(self.heads, self.problem.q.shape[2]).view(1, -1, 1, 1)
        if node.op == "query":
            rows = self._range(self.rows, self.problem.q.shape[1])
            return self._from_first_position(rows.view(1, 1, -1, 1), side=0)
        if node.op == "key":
            keys = self._range(self.keys, self.problem.k.shape[1])
            return self._from_first_position(keys.view(1, 1, 1, -1), side=1)
        return self.program.numbers[node]

    def _range(self, part: slice | Tensor, size: int) -> Tensor:
        if isinstance(part, Tensor):
            return part
        return torch.arange(*part.indices(size), device=self.program.device)

    def _from_first_position(self, positions: Tensor, side: int) -> Tensor:
        provenance = self.problem.provenance
        if provenance is None or provenance.first_positions is None:
            return positions
        return positions + provenance.first_positions[self.batch, side, None, None, None]

    def _safe_index(self, tensor: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
        batch, provenance = len(self.problem.q), self.problem.provenance
        if len(tensor) == 1:
            row = torch.zeros(1, dtype=torch.int64, device=tensor.device)
        elif provenance is None:
            row = self._range(self.batch, batch) // (batch // len(tensor))
        else:
            row = provenance.rows[self.batch] // (provenance.batch // len(tensor))
        sizes = zip(indices, tensor.shape[1:], strict=True)
        return row.view(-1, 1, 1, 1), *(index.remainder(size) for index, size in sizes)
