"""A tile is a span of this rank's queries over a block of keys: an ordinary, local pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from .._problem import ROLES, UNBOUNDED, Options, Problem, Slot, flatten
from .deal import Span
from .schedule import Ring

# Odd, and unlike the step between the seeds of batch rows.
_SEED_PER_QUERY, _SEED_PER_KEY = 0x2545F4914F6CDD1D, 0x1B03738712FAD5C9


def travels(slot: Slot) -> bool:
    return ROLES.get(slot.name) == "keys" or slot.name == "kv_segments"


class Tile(NamedTuple):
    rows: Span
    keys: Span

    def part_of(self, name: str, tensor: Tensor) -> Tensor:
        """A view of an operand that stays on this rank, or of its gradient."""
        role, rows = ROLES.get(name), self.rows
        if role == "rows":
            return tensor.narrow(-3, rows.index, rows.length)
        if role == "statistics" or name == "q_segments":
            return tensor.narrow(-1, rows.index, rows.length)
        if role == "scores":
            for axis, span in ((-2, rows), (-1, self.keys)):
                if tensor.shape[axis] > 1:
                    tensor = tensor.narrow(axis, span.position, span.length)
        return tensor

    def problem(self, whole: Problem, block: Mapping[Slot, Tensor]) -> Problem:
        header, tensors = flatten(whole)
        problem = header.problem(
            block[slot] if travels(slot) else self.part_of(slot.name, tensor)
            for slot, tensor in zip(header.slots, tensors, strict=True)
        )
        layout, shift = problem.layout, self.rows.position - self.keys.position
        if layout.q_offsets is not None:
            layout = layout._replace(q_offsets=layout.q_offsets + shift)
        if layout.seeds is not None:  # the mask is a hash of a tile's own indices
            step = self.rows.position * _SEED_PER_QUERY + self.keys.position * _SEED_PER_KEY
            layout = layout._replace(seeds=layout.seeds + step % 2**62)
        return problem._replace(layout=layout, options=self._options(whole, shift))

    def _options(self, whole: Problem, shift: int) -> Options:
        options = whole.options._replace(ring=None, ring_fields=(), q_offset=None)
        if options.program is not None:  # as `Recording.with_movable_positions` left them
            integers = *options.program_integers[:-2], self.rows.position, self.keys.position
            options = options._replace(program_integers=integers)
        if whole.layout.q_offsets is not None:
            return options
        # Without the options that change nothing here, more kernels take the tile.
        offset, rows, keys = (
            Ring.of(whole).offset(whole) + shift,
            self.rows.length,
            self.keys.length,
        )
        if offset + rows - 1 <= options.window_left:
            options = options._replace(window_left=UNBOUNDED)
        if keys - 1 - offset <= options.window_right:
            options = options._replace(window_right=UNBOUNDED)
        is_banded = (options.window_left, options.window_right) != (UNBOUNDED, UNBOUNDED)
        needs_offset = (is_banded or whole.slopes is not None) and offset != keys - rows
        return options._replace(q_offset=offset) if needs_offset else options
