"""An all-to-all with every derivative. Torch's own raise under torch.func or give zero tangents."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch_internals.legacy_vmap import is_legacy_batched


def reshard(group: dist.ProcessGroup, *moves: tuple[Tensor, int, int]) -> tuple[Tensor, ...]:
    """For each (tensor, split, join): cut axis `split` among the ranks, and lay the pieces
    received end to end along axis `join`. Axes count from the front.

    Tensors moved in one call share a graph node, so ranks whose losses use different ones of them
    still make the same exchanges in the backward pass.
    """
    ranks = group.size()
    pieces = [
        tensor.unflatten(split, (ranks, tensor.shape[split] // ranks)).movedim(split, 0)
        for tensor, split, _ in moves
    ]
    return tuple(
        received.movedim(0, join).flatten(join, join + 1)
        for received, (_, _, join) in zip(_exchange(group, *pieces), moves, strict=True)
    )


def gather(group: dist.ProcessGroup, tensor: Tensor, axis: int) -> Tensor:
    """Every rank's tensor, end to end along `axis`."""
    (gathered,) = reshard(group, (tensor.expand(group.size(), *tensor.shape), 0, axis + 1))
    return gathered.squeeze(0)


def _exchange(group: dist.ProcessGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
    if any(map(is_legacy_batched, tensors)):
        raise NotImplementedError(
            "sequence parallelism does not support is_grads_batched=True or vectorize=True; "
            "use torch.func.vmap, jacrev or jacfwd"
        )
    return _AllToAll.apply(group, *tensors)


def _group_of(ctx: Any) -> dist.ProcessGroup:
    group = ctx.group()
    if group is None:
        raise RuntimeError("the process group of this attention call has been destroyed")
    return group


class _AllToAll(torch.autograd.Function):
    """Row j on rank i becomes row i on rank j. That is linear and its own transpose, so each rule
    is the same exchange. Missing cotangents and tangents are sent as zeros: other ranks wait."""

    @staticmethod
    def forward(group: dist.ProcessGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = tuple(tensor.new_empty(tensor.shape) for tensor in tensors)
        for received, tensor in zip(results, tensors, strict=True):
            if tensor.numel():
                dist.all_to_all_single(received, tensor.contiguous(), group=group)
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # A graph that outlived destroy_process_group would keep the group's threads running.
        ctx.group = weakref.ref(inputs[0])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_exchange(_group_of(ctx), *cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        return _exchange(_group_of(ctx), *tangents[1:])

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], group: dist.ProcessGroup, *tensors: Tensor
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        # Those zeros are unmapped, on some ranks only, so every tensor travels mapped.
        mapped = [
            tensor.expand(info.batch_size, *tensor.shape).movedim(0, 1)
            if dim is None
            else tensor.movedim(dim, 1)
            for tensor, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        return _exchange(group, *mapped), (1,) * len(tensors)
