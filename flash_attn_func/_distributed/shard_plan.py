"""Which part of a call each rank of a device mesh computes, and how tensors get to it and back.

On each mesh axis, q's placement decides what a rank computes. The other tensors follow it.

    sharded by batch, evenly or not     its rows
    sharded by heads                    its heads; k and v are gathered unless they split alike
    replicated                          everything
    by sequence or head dim, Partial    some heads, or else some rows, or else everything
    so that some rank has no head       some rows, or else everything

A sequence shard comes back as one. An option's gradient goes back to where the option was. For a
replicated DTensor it is Partial if all ranks read the whole, and gathered if each reads a part. A
plain tensor gets the whole gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._torch_internals import beneath_transforms
from .axes import Axes
from .dtensor_boundary import Boundary, Placements
from .head_split import kv_heads_for, shard_seeds


def placements_of(name: str, tensor: Tensor, mesh: DeviceMesh) -> Placements:
    """A DTensor's placements as the caller sees it: an axis that vmap hides counts as whole."""
    beneath, axes = beneath_transforms(tensor)
    assert isinstance(beneath, DTensor)
    if beneath.device_mesh != mesh:
        raise ValueError(f"{name} must be on the queries' mesh, {mesh}, got {beneath.device_mesh}")

    def seen(placement: Placement) -> Placement:
        if type(placement) is Shard:
            axis = axes[placement.dim]
            return Replicate() if axis is None else Shard(axis)
        if type(placement) not in (Replicate, Partial):
            raise ValueError(
                f"{name} must be placed by Shard, Replicate or Partial, got {placement!r}"
            )
        return placement

    return tuple(map(seen, beneath.placements))


def _chunk(size: int, chunks: int, index: int) -> tuple[int, int]:
    """The start and length of a piece, cut as by torch.chunk, which is how DTensor shards."""
    step = (size + chunks - 1) // chunks
    start = min(index * step, size)
    return start, min(step, size - start)


@dataclass(frozen=True)
class Plan:
    """Each mesh axis cuts the "batch" or the "heads", or is None and repeats the work."""

    mesh: DeviceMesh
    cuts: tuple[str | None, ...]
    q_sizes: dict[str, int]
    q_sharded_along: tuple[str | None, ...]

    @classmethod
    def for_queries(cls, name: str, q: Tensor, axes: Axes, mesh: DeviceMesh) -> Plan:
        """Follow q's placements where attention can, and else find another axis to cut."""
        placements = placements_of(name, q, mesh)
        along = tuple(axes[p.dim] if isinstance(p, Shard) else None for p in placements)
        plan = cls(mesh, (None,) * mesh.ndim, dict(zip(axes, q.shape, strict=True)), along)
        for i, axis in enumerate(along):
            plan = plan._cutting(i, [axis] if axis in ("batch", "heads") else [])
        for i, placement in enumerate(placements):
            if plan.cuts[i] is None and not placement.is_replicate():
                plan = plan._cutting(i, ["heads", "batch"])
        return plan

    def _cutting(self, mesh_axis: int, candidates: Sequence[str | None]) -> Plan:
        for axis in candidates:
            plan = replace(self, cuts=(*self.cuts[:mesh_axis], axis, *self.cuts[mesh_axis + 1 :]))
            # An axis of size 1 may be broadcasting, and attention needs at least one head.
            if self.q_sizes.get(axis or "", 0) > 1 and plan._every_rank_has_heads():
                return plan
        return self

    def _every_rank_has_heads(self) -> bool:
        lengths = [self.q_sizes.get("heads", 1)]
        for chunks, _ in self._positions("heads"):
            lengths = [_chunk(size, chunks, i)[1] for size in lengths for i in (0, chunks - 1)]
        return all(length > 0 for length in lengths)

    def _positions(self, *axes: str) -> list[tuple[int, int]]:
        """The size of each mesh axis that cuts one of `axes`, and this rank's place on it."""
        places = zip(self.mesh.shape, self.mesh.get_coordinate() or (), self.cuts, strict=True)
        return [(size, index) for size, index, cut in places if cut in axes]

    def _placements(self, axes: Axes, along: Sequence[str | None]) -> Placements:
        return tuple(Shard(axes.index(axis)) if axis in axes else Replicate() for axis in along)

    def take(self, name: str, tensor: Tensor, axes: Axes) -> Tensor:
        """What this rank needs of a DTensor."""
        heads = self.q_sizes.get("heads", 1)
        head_shards = math.prod(size for size, _ in self._positions("heads"))

        def cut_as(axis: str, size: int) -> str:
            if axis == "kv_heads" and (size == heads or size % head_shards == 0):
                axis = "heads"
            return "broadcast" if size == 1 else axis

        cut_axes = tuple(map(cut_as, axes, tensor.shape))
        taken = self._placements(cut_axes, self.cuts)
        # Ranks that use one value for different work each hold a term of its gradient.
        given = tuple(
            Partial() if cut is not None and placement.is_replicate() else placement
            for cut, placement in zip(self.cuts, taken, strict=True)
        )
        delivered = tuple(
            held if held.is_shard() else gradient if gradient.is_partial() else Replicate()
            for held, gradient in zip(placements_of(name, tensor, self.mesh), given, strict=True)
        )
        if delivered != given:  # torch 2.6 cannot move a tensor and leave it partial
            delivered = tuple(Replicate() if p.is_partial() else p for p in delivered)
        local = Boundary(self.mesh, tuple(tensor.shape), taken, given, delivered).to_local(tensor)
        if "kv_heads" not in cut_axes:
            return local
        start, length = 0, heads
        for chunks, index in self._positions("heads"):
            offset, length = _chunk(length, chunks, index)
            start += offset
        return kv_heads_for(local, axes.index("kv_heads"), heads, start, start + length)

    def give(self, local: Tensor, axes: Axes) -> Tensor:
        """A result as a DTensor, sharded as q is wherever it has the same axis."""
        shape = tuple(
            self.q_sizes[axis] if axis in self.cuts else size
            for axis, size in zip(axes, local.shape, strict=True)
        )
        computed = self._placements(axes, self.cuts)
        pairs = zip(self.q_sharded_along, self.cuts, strict=True)
        delivered = self._placements(axes, [axis if axis in axes else cut for axis, cut in pairs])
        return Boundary(self.mesh, shape, computed, computed, delivered).from_local(local)

    def replicated(self, tensor: Tensor) -> Tensor:
        """A plain tensor that every rank holds, as a DTensor. Its gradient comes back whole."""
        whole = (Replicate(),) * self.mesh.ndim
        return Boundary(self.mesh, tuple(tensor.shape), whole, whole, whole).from_local(tensor)

    def dropout_seeds(self, batch: int, device: torch.device) -> Tensor:
        """Independent across shards and equal across replicas, however the ranks were seeded."""
        shard, shards = 0, 1
        for size, index in self._positions("batch", "heads"):
            shard, shards = shard * size + index, shards * size
        seeds = shard_seeds(shard, shards, batch, device)
        whole = (Replicate(),) * self.mesh.ndim
        drawn = tuple(
            Partial("max") if cut is None and size > 1 else Replicate()
            for cut, size in zip(self.cuts, self.mesh.shape, strict=True)
        )
        if drawn == whole:
            return seeds
        boundary = Boundary(self.mesh, tuple(seeds.shape), whole, drawn, drawn)
        return boundary.to_local(boundary.from_local(seeds))
