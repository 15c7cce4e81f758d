"""The ranks that share a sequence, and how its tokens lie on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._ranks.agreement import Lengths, report_rejection, require_agreement
from .._ranks.deal import Deal
from .._torch_internals.process_groups import group_named
from .all_to_all import gather

LAYOUTS = ("contiguous", "zigzag")

Fact = TypeVar("Fact")


def process_groups(group: Any) -> list[dist.ProcessGroup]:
    """One for each axis of a mesh. Dynamo traces this."""
    groups = _axes_of(group)
    _require_rising(group, groups)
    return groups


def _axes_of(group: Any) -> list[dist.ProcessGroup]:
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first")
    if group is None or isinstance(group, dist.ProcessGroup):
        return [group or dist.group.WORLD]  # type: ignore[list-item]
    place = group.get_coordinate() if hasattr(group, "get_coordinate") else None
    if place is None or len(place) > 2:
        raise TypeError(
            "group must be a process group, or a 1-D or 2-D device mesh, with this rank in it, "
            f"got {group}"
        )
    return [group.get_group(axis) for axis in range(len(place))]


def _require_rising(mesh: Any, axes: Sequence[dist.ProcessGroup]) -> None:
    if len(axes) == 2 and list(mesh.get_coordinate()) != [each.rank() for each in axes]:
        raise ValueError(f"the ranks of group must rise along both of its axes, got {mesh}")


def names_of(group: Any) -> tuple[str, ...]:
    return _found_out(_names_of, group)


def place_of(group: Any) -> tuple[int, int]:
    return _found_out(_place_of, group)


def _names_of(group: Any) -> tuple[str, ...]:
    return tuple([each.group_name for each in process_groups(group)])


def _place_of(group: Any) -> tuple[int, int]:
    return place_in(process_groups(group))


def _found_out(fact: Callable[[Any], Fact], group: Any) -> Fact:
    """Dynamo guards on a mesh, but in torch 2.6 cannot trace a look at its axes."""
    if is_dynamo_compiling() and not (group is None or isinstance(group, dist.ProcessGroup)):
        from .._torch_internals.trace_time import run_while_tracing

        return run_while_tracing(fact, group)
    return fact(group)


def place_in(groups: Sequence[dist.ProcessGroup]) -> tuple[int, int]:
    """This rank, counted along the last axis first, and the number of ranks."""
    rank = 0
    for group in groups:
        rank = rank * group.size() + group.rank()
    return rank, math.prod([group.size() for group in groups])


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


class Grid:
    """A group of ranks, or rows of them, for the length of one call."""

    def __init__(self, names: Sequence[str], checks_ranks: bool) -> None:
        self.names, self.groups = tuple(names), [group_named(name) for name in names]
        self.rank, self.size = place_in(self.groups)
        self.checks_ranks = checks_ranks and self.size > 1

    @staticmethod
    def of(group: Any, checks_ranks: bool, q: object) -> Grid:
        """From a caller's argument. Only the misplaced ranks of a mesh can see that they are."""
        axes = _axes_of(group)
        grid = Grid([each.group_name for each in axes], checks_ranks)
        with grid.sharing_errors(q):
            _require_rising(group, axes)
        return grid

    @contextmanager
    def sharing_errors(self, q: object) -> Iterator[None]:
        """An error in here reaches the other ranks in `lengths`, which must come next."""
        try:
            yield
        except Exception as error:
            if self.checks_ranks:
                report_rejection(self.groups, error, q)
            raise

    def lengths(self, facts: Mapping[str, object], q: object, own: Lengths) -> list[Lengths]:
        """Each rank's. Unchecked, they are taken to be equal."""
        if not self.checks_ranks:
            return [own] * self.size
        return require_agreement(self.groups, facts, q, own)

    def deal(self, name: str, lengths: Sequence[int], layout: str) -> Deal:
        if layout == "contiguous":
            return Deal.contiguous(lengths)
        deal = Deal.zigzag(lengths)
        if self.checks_ranks and deal != (even := Deal.even(deal.total, self.size, is_zigzag=True)):
            raise ValueError(
                f"with layout='zigzag', the ranks' slices of {name} must have the lengths that "
                f"shard_sequence gives, {[*map(even.length, range(self.size))]}, got {lengths}"
            )
        return deal

    def gather(self, tensor: Tensor, axis: int, deal: Deal) -> Tensor:
        """`axis` counts from the end."""
        for name, group in reversed([*zip(self.names, self.groups, strict=True)]):
            size = group.size()
            team = self.rank // (self.size // len(deal.early) * size)
            tensor = gather(name, tensor, axis, deal.within_team(team, size))
            deal = deal.between_teams(size)
        return tensor
