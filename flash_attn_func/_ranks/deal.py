"""Which tokens of a sequence each rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    """Consecutive tokens of one rank."""

    position: int  # of the first, in the whole sequence
    index: int  # type: ignore[assignment]  # of the first, in the rank's slice
    length: int

    def within(self, start: int, stop: int) -> Span:
        """Those at the positions from `start` to before `stop`."""
        skipped = max(0, start - self.position)
        length = max(0, min(self.length, stop - self.position) - skipped)
        return Span(self.position + skipped, self.index + skipped, length)


class Deal(NamedTuple):
    """The sequence is the ranks' early chunks in rank order, then their late chunks in reverse.
    A rank's slice is its early chunk and then its late one. These are their lengths."""

    early: tuple[int, ...]
    late: tuple[int, ...]

    @staticmethod
    def contiguous(lengths: Sequence[int]) -> Deal:
        return Deal(tuple(lengths), (0,) * len(lengths))

    @staticmethod
    def zigzag(lengths: Sequence[int]) -> Deal:
        return Deal(tuple(n - n // 2 for n in lengths), tuple(n // 2 for n in lengths))

    @staticmethod
    def even(total: int, ranks: int, is_zigzag: bool) -> Deal:
        """The chunks are those of `torch.tensor_split`."""
        count = 2 * ranks if is_zigzag else ranks
        chunks = tuple([(total + count - 1 - i) // count for i in range(count)])
        return Deal(chunks[:ranks], chunks[ranks:][::-1]) if is_zigzag else Deal.contiguous(chunks)

    @staticmethod
    def from_flat(lengths: Sequence[int]) -> Deal:
        ranks = len(lengths) // 2
        return Deal(tuple(lengths[:ranks]), tuple(lengths[ranks:]))

    def flat(self) -> tuple[int, ...]:
        return self.early + self.late

    @property
    def total(self) -> int:
        return sum(self.flat())

    def length(self, rank: int) -> int:
        return self.early[rank] + self.late[rank]

    def spans(self, rank: int) -> tuple[Span, Span]:
        late_position = sum(self.early) + sum(self.late[rank + 1 :])
        early = Span(sum(self.early[:rank]), 0, self.early[rank])
        return early, Span(late_position, early.length, self.late[rank])

    def slice_of(self, whole: Tensor, axis: int, rank: int) -> Tensor:
        early, late = [whole.narrow(axis, x.position, x.length) for x in self.spans(rank)]
        return torch.cat([early, late], axis) if self.late[rank] else early

    def within_team(self, team: int, size: int) -> Deal:
        """Of the tokens that `size` consecutive ranks hold together."""
        members = slice(team * size, (team + 1) * size)
        return Deal(self.early[members], self.late[members])

    def between_teams(self, size: int) -> Deal:
        teams = [self.within_team(team, size) for team in range(len(self.early) // size)]
        return Deal(tuple(sum(x.early) for x in teams), tuple(sum(x.late) for x in teams))
