"""Private torch APIs of the distributed features, pinned by tests/distributed/test_internals.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_functorch = torch._C._functorch


def beneath_transforms(tensor: Tensor) -> tuple[Tensor, list[int | None]]:
    """The tensor that torch.func has wrapped, and which axis of `tensor` each of its axes is.

    An axis that vmap hides is None.
    """
    axes: list[int | None] = list(range(tensor.dim()))
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            axes.insert(_functorch.maybe_get_bdim(tensor), None)
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, axes


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, but Dynamo is imported at the first call rather than now."""
    return cast(Function, torch._disable_dynamo(function))
