"""What `score_mod` and `mask_mod` did, in plain tuples, and the tensors and numbers they used."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..program import MOST_AXES, MOST_TENSORS
from .vocabulary import Reference, Step


class Recording(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[Reference | None, Reference | None]  # of score_mod and of mask_mod
    tensors: Sequence[Tensor]
    floats: Sequence[float]
    integers: Sequence[int]

    def with_positions(self, name: str, positions: Tensor) -> Recording:
        """The functions then get positions[i] where their "head" or "query" would be i."""
        what = "tensor" if positions.numel() else "empty"
        table: Reference = what, len(self.tensors), positions.dtype
        steps = tuple((*x[:2], (table,), ()) if x[0] == name else x for x in self.steps)
        return self._replace(steps=steps, tensors=[*self.tensors, positions])

    def with_movable_positions(self) -> Recording:
        """The last two integers, 0 at first, are then added to the "query" and the "key"."""
        count = len(self.integers)
        shifts = {"query": ("int", count, None), "key": ("int", count + 1, None)}
        steps = tuple((*x[:2], (shifts[x[0]],), ()) if x[0] in shifts else x for x in self.steps)
        return self._replace(steps=steps, integers=[*self.integers, 0, 0])

    def with_symbolic_floats_captured(self, device: torch.device) -> Recording:
        """An operator's floats are constants of a compiled graph, but its tensors are inputs."""
        symbolic = [n for n, number in enumerate(self.floats) if isinstance(number, torch.SymFloat)]
        if not symbolic:
            return self
        dtype = torch.float32 if device.type == "mps" else torch.float64
        # A product is among the few uses of such a float that the compiler keeps symbolic.
        one = torch.ones((), dtype=dtype, device=device)
        numbers = torch.stack([one * self.floats[n] for n in symbolic])
        moved: dict[Reference, Reference] = {
            ("float", n, None): ("float", ("row", (len(self.tensors), row), dtype), None)
            for row, n in enumerate(symbolic)
        }
        floats = [0.0 if n in symbolic else number for n, number in enumerate(self.floats)]
        return self._referring(moved)._replace(tensors=[*self.tensors, numbers], floats=floats)

    def with_tensors_stacked_to_fit(self) -> Recording:
        """Each `w[n]` in a loop is a tensor of its own, and kernels take only so many."""
        if (excess := len(self.tensors) - MOST_TENSORS) <= 0:
            return self
        groups: dict[object, list[int]] = {}
        for position, x in enumerate(self.tensors):
            kind = (x.dtype, x.device, str(x.shape)) if x.dim() < MOST_AXES else position
            groups.setdefault(kind, []).append(position)
        tensors, moved = list(self.tensors), dict[Reference, Reference]()
        # Stacking copies, so it starts with the tensors that are likely to be small.
        for members in sorted(groups.values(), key=lambda members: tensors[members[0]].dim()):
            if excess > 0 and len(members) > 1:
                with torch.autocast("cpu", enabled=False):  # whose stack refuses some dtypes
                    stack = torch.stack([tensors[position] for position in members])
                for row, position in enumerate(members):
                    moved["tensor", position, stack.dtype] = "row", (len(tensors), row), stack.dtype
                tensors.append(stack)
                excess -= len(members) - 1
        return self._referring(moved)._replace(tensors=tensors)

    def _referring(self, moved: Mapping[Reference, Reference]) -> Recording:
        steps = tuple(
            (
                name,
                dtype,
                tuple(moved.get(x, x) for x in positional),
                tuple((key, moved.get(x, x)) for key, x in named),
            )
            for name, dtype, positional, named in self.steps
        )
        score, mask = (None if x is None else moved.get(x, x) for x in self.results)
        return self._replace(steps=steps, results=(score, mask))
