"""An all-to-all with every derivative. Torch's own raise under torch.func or give zero tangents."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.operators import LIBRARY
from .._ranks.deal import Deal
from .._torch_internals import below_autograd, has_values
from .._torch_internals.legacy_vmap import is_legacy_batched
from .._torch_internals.process_groups import group_named
from .._tracing.graphs import intercept_transforms


@dataclass(frozen=True)
class Move:
    """Deals one axis out among the ranks, and joins what arrives along another. Axes count from the
    end, so vmap's make no difference."""

    cut_axis: int
    cut: Deal
    join_axis: int
    join: Deal

    def back(self) -> Move:
        return Move(self.join_axis, self.join, self.cut_axis, self.cut)


def reshard(group: str, *moves: tuple[Tensor, Move]) -> tuple[Tensor, ...]:
    """Tensors moved in one call share a graph node, so ranks whose losses use different ones of
    them still make the same exchanges in the backward pass."""
    tensors = [tensor for tensor, _ in moves]
    return _Route(group, tuple(move for _, move in moves)).send(tensors)


def gather(group: str, tensor: Tensor, axis: int, deal: Deal) -> Tensor:
    """The whole of which each rank has a slice along `axis`, which counts from the end."""
    ranks = len(deal.early)
    move = Move(-tensor.dim() - 1, Deal.contiguous([1] * ranks), axis, deal)
    return reshard(group, (tensor.expand(ranks, *tensor.shape), move))[0].squeeze(0)


@dataclass(frozen=True)
class _Route:
    group: str  # its name, as a graph that held the group would keep its threads running
    moves: tuple[Move, ...]

    def send(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if any(map(is_legacy_batched, tensors)):
            raise NotImplementedError(
                "an exchange between ranks does not support is_grads_batched=True or "
                "vectorize=True; use torch.func.vmap, jacrev or jacfwd"
            )
        return _AllToAll.apply(self, *tensors)


class _AllToAll(torch.autograd.Function):
    """It is linear, and the move back is its transpose. Missing cotangents and tangents are sent
    as zeros, since other ranks wait for them."""

    @staticmethod
    def forward(route: _Route, *tensors: Tensor) -> tuple[Tensor, ...]:
        def moved(tensor: Tensor, x: Move) -> Tensor:
            arguments = tensor, route.group, x.cut_axis, x.cut.flat(), x.join_axis, x.join.flat()
            if not below_autograd and has_values(tensor):
                return _exchange(*arguments)
            with below_autograd():
                return torch.ops.flash_attn_func.all_to_all.default(*arguments)

        return tuple(map(moved, tensors, route.moves))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.route = inputs[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        back = _Route(ctx.route.group, tuple(move.back() for move in ctx.route.moves))
        return None, *back.send(cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        return ctx.route.send(tangents[1:])

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], route: _Route, *tensors: Tensor
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        # Those zeros are unmapped, on some ranks only, so every tensor travels mapped.
        mapped = [
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        return route.send(mapped), (0,) * len(tensors)


def _decode(cut_axis: int, cut: Sequence[int], join_axis: int, join: Sequence[int]) -> Move:
    return Move(cut_axis, Deal.from_flat(cut), join_axis, Deal.from_flat(join))


def _new_result(tensor: Tensor, group: str, *description: Any) -> Tensor:
    move, shape = _decode(*description), list(tensor.shape)
    shape[move.cut_axis] = move.cut.length(group_named(group).rank())
    shape[move.join_axis] = move.join.total
    return tensor.new_empty(shape)


def _exchange(tensor: Tensor, group: str, *description: Any) -> Tensor:
    move, result = _decode(*description), _new_result(tensor, group, *description)
    sent, received = tensor.new_empty(tensor.numel()), tensor.new_empty(result.numel())
    for packed, tokens in _pieces(sent, tensor, move.cut_axis, move.cut):
        packed.copy_(tokens)
    sizes = _sizes(result, move.join_axis, move.join), _sizes(tensor, move.cut_axis, move.cut)
    dist.all_to_all_single(received, sent, *sizes, group=group_named(group))
    for packed, tokens in _pieces(received, result, move.join_axis, move.join):
        tokens.copy_(packed)
    return result


def _shapes(tensor: Tensor, axis: int, deal: Deal) -> list[tuple[int, ...]]:
    before, (_, *after) = tensor.shape[:axis], tensor.shape[axis:]
    return [(*before, deal.length(rank), *after) for rank in range(len(deal.early))]


def _sizes(tensor: Tensor, axis: int, deal: Deal) -> list[int]:
    return [math.prod(shape) for shape in _shapes(tensor, axis, deal)]


def _pieces(
    buffer: Tensor, tensor: Tensor, axis: int, deal: Deal
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each span of the deal, in a buffer that holds one rank's after another, and in the tensor."""
    slices = zip(buffer.split(_sizes(tensor, axis, deal)), _shapes(tensor, axis, deal), strict=True)
    for rank, (flat, shape) in enumerate(slices):
        for position, index, length in deal.spans(rank):
            if length:
                packed = flat.view(shape).narrow(axis, index, length)
                yield packed, tensor.narrow(axis, position, length)


def _run_recorded(tensor: Tensor, group: str, *description: Any) -> Tensor:
    return reshard(group, (tensor, _decode(*description)))[0]


LIBRARY.define(
    "all_to_all(Tensor tensor, str group, int cut_axis, SymInt[] cut, int join_axis, SymInt[] join)"
    " -> Tensor"
)
LIBRARY.impl("all_to_all", _exchange, "CompositeExplicitAutograd")
LIBRARY.impl("all_to_all", _run_recorded, "Autograd")
intercept_transforms("all_to_all", _run_recorded)
torch.library.register_fake("flash_attn_func::all_to_all", _new_result, lib=LIBRARY)
