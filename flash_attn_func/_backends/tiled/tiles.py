"""A tile of a dense problem's scores, and what a program reads there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._mods.program import Evaluator
from ..._problem import present
from ..scatter import add_rows, flat_index


class Tile(NamedTuple):
    batch: slice
    heads: slice
    rows: slice
    keys: slice | Tensor  # indices, when there are hidden blocks between the live ones

    @property
    def width(self) -> int:
        return len(self.keys) if isinstance(self.keys, Tensor) else self.keys.stop - self.keys.start


class ProgramOnTiles(Evaluator[Tile]):
    def visible(self, tile: Tile) -> Tensor:
        return present(self.values([self.stage.visible], tile)[0])

    def constant(self, number: float, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:  # torch.full refuses a number that rounds to infinity
            number = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
        return torch.full((1, 1, 1, 1), number, dtype=dtype, device=self.problem.q.device)

    def position(self, name: str, pairs: Tile) -> Tensor:
        problem = self.problem
        if name == "batch":
            return present(problem.layout.sequence_ids)[pairs.batch, :, None, None]
        if name == "head":
            return self._range(pairs.heads, problem.q.shape[2]).view(1, -1, 1, 1)
        if name == "query":
            side, positions = 0, self._range(pairs.rows, problem.q.shape[1]).view(1, 1, -1, 1)
        else:
            side, positions = 1, self._range(pairs.keys, problem.k.shape[1]).view(1, 1, 1, -1)
        if problem.provenance is None or problem.provenance.first_positions is None:
            return positions
        return positions + problem.provenance.first_positions[pairs.batch, side, None, None, None]

    def load(self, captured: Tensor, indices: Sequence[Tensor], pairs: Tile) -> Tensor:
        return captured[self._safe_index(captured, indices, pairs)]

    def add_at_load(
        self, total: Tensor, indices: Sequence[Tensor], tile: Tile, gradient: Tensor
    ) -> None:
        """Add each pair's gradient to the element of a contiguous tensor that the pair loaded."""
        flat = flat_index(total.shape, self._safe_index(total, indices, tile))
        summed = gradient.sum_to_size(flat.shape).to(total.dtype)
        add_rows(total.view(-1), flat.flatten(), summed.flatten())

    def _range(self, part: slice | Tensor, size: int) -> Tensor:
        if isinstance(part, Tensor):
            return part
        return torch.arange(*part.indices(size), device=self.problem.q.device)

    def _safe_index(
        self, tensor: Tensor, indices: Sequence[Tensor], tile: Tile
    ) -> tuple[Tensor, ...]:
        batch, provenance = len(self.problem.q), self.problem.provenance
        if len(tensor) == 1:
            row = torch.zeros(1, dtype=torch.int64, device=tensor.device)
        elif provenance is None:
            row = self._range(tile.batch, batch) // (batch // len(tensor))
        else:
            row = provenance.rows[tile.batch] // (provenance.batch // len(tensor))
        sizes = zip(indices, tensor.shape[1:], strict=True)
        return row.view(-1, 1, 1, 1), *(index.remainder(size) for index, size in sizes)
