"""Finds out which tensors carry tangents, before a collective would drop or miscount them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._torch_internals import (
    LeanFunction,
    has_values,
    is_transformed,
    outside_transforms,
    transforms_active,
)
from ..._torch_internals.tracers import is_tracing
from ..._torch_internals.transforms import is_dual
from .linear import is_forward_mode_on

_USE_FUNCTIONAL = (
    "use a sum, mean, gather, scatter or exchange from torch.distributed._functional_collectives"
)


class _Counter:
    levels = 0


class _Probe(LeanFunction):
    """torch calls `jvp` once for each level at which the tensor has a tangent."""

    @staticmethod
    def forward(counter: _Counter, tensor: Tensor) -> Tensor:
        return torch.empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[_Counter, Tensor], output: Tensor) -> None:
        ctx.counter = inputs[0]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        ctx.counter.levels += 1
        return torch.empty(0)

    @staticmethod
    def vmap(info: Any, in_dims: Any, counter: _Counter, tensor: Tensor) -> tuple[Tensor, None]:
        return _Probe.apply(counter, tensor), None


def inexact_among(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from inexact_among(value)
        elif isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            yield value


def _count_tangents(tensors: Iterable[Tensor]) -> int:
    counts = [0]
    for tensor in tensors if is_forward_mode_on() else ():
        if transforms_active() and not is_transformed(tensor):
            counts.append(is_dual(tensor))  # FSDP2 gathers these where no Function can run
        else:
            _Probe.apply(counter := _Counter(), tensor)
            counts.append(counter.levels)
    return max(counts)


def refuse_tangents(name: str, values: Iterable[object], advice: str = _USE_FUNCTIONAL) -> None:
    if _count_tangents(inexact_among(values)):
        raise NotImplementedError(
            f"{name} would drop the tangent of its tensor. Detach the tensor, or {advice}"
        )


def agree_on_tangents(name: str, tensors: Sequence[Tensor], group: Any) -> bool:
    """Whether there are any. Each travels in a collective of its own, which all ranks must join."""
    if not tensors or not is_forward_mode_on():
        return False
    count = _count_tangents(tensors)
    if not is_tracing() and has_values(tensors[0]):
        with outside_transforms():
            bounds = torch.tensor([count, -count], device=tensors[0].device)
            dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
            most, negated_least = bounds.tolist()
        if most != -negated_least:
            raise RuntimeError(
                f"{name} got a tangent on some ranks only. Give every rank's tensor one, if only "
                "of zeros, as in `0 * x` for an x that has a tangent"
            )
    return count > 0
