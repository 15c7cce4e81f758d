"""Sends spans of tokens to one rank, and gets some from another, while the caller computes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .deal import Span

Name = TypeVar("Name", bound=Hashable)


class Delivery(Generic[Name]):
    """Every rank of the group must start one, even with nothing to send or get.

    It is an all-to-all with two peers. Unlike a send, that needs no first call by all ranks on
    NCCL, and takes a GPU's tensors on gloo.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        models: Mapping[Name, Tensor],
        token_axis: int,
        sent: tuple[int, Sequence[Mapping[Name, Tensor]]],
        expected: tuple[int, Sequence[Span]],
    ) -> None:
        """Each parcel has a tensor like each of the `models`, but for its tokens. `sent` is a rank
        and the parcels for it, and `expected` a rank and the tokens of its parcels."""
        (destination, parcels), (source, spans) = sent, expected
        lengths = [next(iter(parcel.values())).shape[token_axis] for parcel in parcels]
        self._outgoing, slots = _buffer(models, token_axis, lengths)
        for parcel, slot in zip(parcels, slots, strict=True):
            for name, tensor in parcel.items():
                slot[name].copy_(tensor)
        incoming, self._parcels = _buffer(models, token_axis, [span.length for span in spans])
        ranks = range(group.size())
        self._work = dist.all_to_all_single(
            incoming,
            self._outgoing,
            [len(incoming) * (rank == source) for rank in ranks],
            [len(self._outgoing) * (rank == destination) for rank in ranks],
            group=group,
            async_op=True,
        )

    def wait(self) -> list[dict[Name, Tensor]]:
        assert self._work is not None
        self._work.wait()
        return self._parcels


def _buffer(
    models: Mapping[Name, Tensor], token_axis: int, lengths: Sequence[int]
) -> tuple[Tensor, list[dict[Name, Tensor]]]:
    """Bytes, and a parcel of views of them for each length."""
    places = [
        (number, name, (*model.shape[:token_axis], length, *model.shape[token_axis + 1 :]))
        # The widest come first, which aligns each view.
        for name, model in sorted(models.items(), key=lambda item: -item[1].itemsize)
        for number, length in enumerate(lengths)
    ]
    sizes = [math.prod(shape) * models[name].itemsize for _, name, shape in places]
    buffer = next(iter(models.values())).new_empty(sum(sizes), dtype=torch.uint8)
    parcels: list[dict[Name, Tensor]] = [{} for _ in lengths]
    for (number, name, shape), piece in zip(places, buffer.split(sizes), strict=True):
        parcels[number][name] = piece.view(models[name].dtype).view(shape)
    return buffer, parcels
