"""DTensors to local tensors and back, differentiably to any order and under torch.func.

Torch's `to_local`, `from_local` and `redistribute` raise under torch.func, and depending on the
version silently cut the graph of a second backward pass. Here they run only inside two Functions
that are each other's backward.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from .._torch_internals import forward_mode_active
from .._torch_internals.dtensor import add_alias_strategy
from .exact.conversions import as_dual, reveal

Placements = tuple[Placement, ...]


@dataclass(frozen=True)
class Boundary:
    """How a tensor crosses in one direction, and its gradient in the other."""

    mesh: DeviceMesh
    shape: tuple[int, ...]  # global
    taken: Placements  # what a local tensor holds when it comes from a DTensor
    given: Placements  # what a local tensor holds when it becomes one
    delivered: Placements  # the placements of the DTensor that it becomes
    was_forward_mode: bool = field(default_factory=forward_mode_active)

    def to_local(self, tensor: Tensor) -> Tensor:
        return _ToLocal.apply(tensor, self)

    def from_local(self, tensor: Tensor) -> Tensor:
        return reveal(_FromLocal.apply(tensor, self))

    def with_first_axis(self, size: int) -> Boundary:
        taken, given, delivered = (
            tuple(Shard(p.dim + 1) if isinstance(p, Shard) else p for p in placements)
            for placements in (self.taken, self.given, self.delivered)
        )
        return Boundary(
            self.mesh, (size, *self.shape), taken, given, delivered, self.was_forward_mode
        )


def _placed(tensor: DTensor, placements: Placements) -> DTensor:
    if tensor.placements == placements:
        return tensor
    detached: Any = tensor.detach() if tensor.requires_grad else tensor  # or torch warns
    return detached.redistribute(placements=placements)


class _Crossing(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Boundary], output: Tensor) -> None:
        ctx.boundary = inputs[1]
        ctx.set_materialize_grads(False)


class _ToLocal(_Crossing):
    @staticmethod
    def forward(tensor: DTensor, boundary: Boundary) -> Tensor:
        local = _placed(tensor, boundary.taken).to_local()
        return local.detach()  # autograd must not mark the DTensor's own shard

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return ctx.boundary.to_local(tangent)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, None]:
        return None if cotangent is None else ctx.boundary.from_local(cotangent), None

    @staticmethod
    def vmap(info: Any, in_dims: Any, tensor: Tensor, boundary: Boundary) -> tuple[Tensor, int]:
        return boundary.with_first_axis(info.batch_size).to_local(tensor.movedim(in_dims[0], 0)), 0


class _FromLocal(_Crossing):
    @staticmethod
    def forward(tensor: Tensor, boundary: Boundary) -> Tensor:
        tensor = tensor.detach()
        # DTensor decides between a view and a copy from the global strides, so the shard must
        # be dense in the same order.
        order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
        if not tensor.permute(order).is_contiguous() or tensor.is_contiguous():
            tensor, order = tensor.contiguous(), sorted(order)
        strides, step = [0] * tensor.dim(), 1
        for axis in reversed(order):
            strides[axis], step = step, step * max(boundary.shape[axis], 1)
        mesh, shape = boundary.mesh, torch.Size(boundary.shape)
        whole = DTensor.from_local(tensor, mesh, boundary.given, shape=shape, stride=tuple(strides))
        return as_dual(_placed(whole, boundary.delivered), boundary.was_forward_mode)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        add_alias_strategy()
        return ctx.boundary.from_local(tangent)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, None]:
        return None if cotangent is None else ctx.boundary.to_local(cotangent), None

    @staticmethod
    def vmap(info: Any, in_dims: Any, tensor: Tensor, boundary: Boundary) -> tuple[Tensor, int]:
        mapped = boundary.with_first_axis(info.batch_size)
        return mapped.from_local(tensor.movedim(in_dims[0], 0)), 0
