"""Brings a rank each block of keys that it sees, and takes their gradients back to the owner."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from .._problem import Problem, Results, Slot, flatten
from .deal import Span
from .post import Delivery
from .schedule import Block, Step, steps_of
from .tiles import Tile, travels

Name = TypeVar("Name")
Visit = Callable[[Tile, Problem], Results]


def travelling_operands(problem: Problem) -> dict[Slot, Tensor]:
    header, tensors = flatten(problem)
    return {slot: x for slot, x in zip(header.slots, tensors, strict=True) if travels(slot)}


def circulate(group: dist.ProcessGroup, problem: Problem, visit: Visit, sums: Results) -> None:
    """Calls `visit` on each tile. It returns the gradients of the tile's keys, if any, and those
    are added to `sums` on the keys' own rank."""
    own, axis = travelling_operands(problem), len(problem.batch_shape)
    # A block's gradients travel in the keys' dtype, in which the kernels give them.
    gradient_models = {name: problem.k.new_empty(()).expand(x.shape) for name, x in sums.items()}

    def parcels(tensors: Mapping[Name, Tensor], spans: Sequence[Span]) -> list[dict[Name, Tensor]]:
        return [{n: x.narrow(axis, s.index, s.length) for n, x in tensors.items()} for s in spans]

    def fetch(step: Step) -> Delivery[Slot]:
        sent = step.reader, parcels(own, step.lent)
        return Delivery(group, own, axis, sent, (step.owner, _keys_of(step)))

    def read(block: Block, operands: Mapping[Slot, Tensor]) -> Results:
        gradients: Results = {}
        for rows in block.readers:
            tile = Tile(rows, block.keys)
            for name, term in visit(tile, tile.problem(problem, operands)).items():
                gradients[name] = gradients[name].add_(term) if name in gradients else term
        return gradients

    def add(spans: Sequence[Span], gradients: Sequence[Results]) -> None:
        for totals, terms in zip(parcels(sums, spans), gradients, strict=True):
            for name, term in terms.items():
                totals[name].add_(term)

    first, *later = steps_of(problem, group.rank())
    coming = fetch(later[0]) if later else None
    for block, operands in zip(first.blocks, parcels(own, _keys_of(first)), strict=True):
        add([block.keys], [read(block, operands)])

    returning: tuple[Step, Delivery[str]] | None = None
    for number, step in enumerate(later, start=1):
        assert coming is not None
        arrived = coming.wait()
        coming = fetch(later[number]) if number < len(later) else None
        gradients = list(map(read, step.blocks, arrived))
        if returning is not None:
            add(returning[0].lent, returning[1].wait())
        returning = None
        if sums:
            sent, expected = (step.owner, gradients), (step.reader, step.lent)
            returning = step, Delivery(group, gradient_models, axis, sent, expected)
        del arrived, gradients
    if returning is not None:
        add(returning[0].lent, returning[1].wait())


def _keys_of(step: Step) -> list[Span]:
    return [block.keys for block in step.blocks]
