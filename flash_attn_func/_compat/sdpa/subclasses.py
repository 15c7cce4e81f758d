"""The SDPA drop-in on tensors that may have an attention of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._distributed.detection import is_dtensor
from ..._torch_internals.interception import torch_sdpa
from ..._torch_internals.subclasses import is_awaited, overrides_operators
from ..._tracing.subclasses import overriding, subclassed
from ..bypass import warn_of_bypass

_COST = "which may take quadratic memory and lack forward mode and second derivatives"


def warn_of_nested() -> None:
    warn_of_bypass(
        f"flash_attn_func leaves nested tensors to torch's attention, {_COST}. Give SDPA jagged "
        "tensors of shape (batch, heads, ragged length, dim), call flash_attn_varlen_func on their "
        "values and offsets, or pad them and pass a mask."
    )


def warn_of_subclass(tensor: object) -> None:
    warn_of_bypass(
        f"flash_attn_func leaves tensors of type {type(tensor).__name__} to their own attention, "
        f"{_COST}. Convert them to plain tensors first."
    )


def tensor_likes(values: Iterable[object]) -> list[object]:
    """Objects that are no tensors, but that torch's functions take for their own."""
    others = [value for value in values if not (value is None or isinstance(value, Tensor))]
    return [value for value in others if hasattr(value, "__torch_function__")]


def first_opaque(values: Iterable[object]) -> Tensor | None:
    """A tensor that may give torch's attention operators a meaning which ours would miss."""
    for tensor in subclassed(values):
        if overrides_operators(tensor) and not (is_dtensor(tensor) or is_awaited(tensor)):
            return tensor
    return None


class HandBack(TorchFunctionMode):
    """Lets subclasses have a call of torch's SDPA, and gives `ours` the call that they pass on.

    A subclass knows SDPA by its identity, so no other function would do. One that only carries
    metadata calls it again, and then dresses the result.
    """

    def __init__(self, ours: Callable[..., Tensor]) -> None:
        super().__init__()
        self.ours, self.was_used = ours, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch_sdpa:
            return func(*args, **kwargs)
        values = [*args, *kwargs.values()]
        if overriding(values) or tensor_likes(values):
            return NotImplemented  # which passes the call to them, with this mode still on
        self.was_used = True
        return self.ours(*args, **kwargs)
