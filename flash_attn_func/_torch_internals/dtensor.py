"""The insides of DTensor. Importing this is slow, unless a DTensor exists already."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from .interception import with_globals
from .lookup import private
from .stack import frames

_FEATURE = "exact derivatives of DTensors"

# Each takes its tensor first, and saves none.
FromLocal = private("torch.distributed.tensor._api._FromTorchTensor", _FEATURE)
ToLocal = private("torch.distributed.tensor._api._ToTorchTensor", _FEATURE)
Redistribute = private("torch.distributed.tensor._api.Redistribute", _FEATURE)

# Forward mode asks the first of a tangent and its primal. If it is false, it copies the tangent
# into the result of the second.
FITS_AS_TANGENT = private("torch.ops.aten._has_same_storage_numel.default", _FEATURE)
NEW_TANGENT = private("torch.ops.aten._new_zeros_with_same_feature_meta.default", _FEATURE)


def add_alias_strategy() -> None:
    """Forward mode aliases every operand, which a DTensor of torch 2.6 refuses.

    This has to last, as a backward pass may come after the block. It only replaces an error.
    """
    if torch.__version__ < "2.13":
        strategies = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
        strategies.setdefault(
            torch.ops.aten.alias.default, strategies[torch.ops.aten.detach.default]
        )


def is_in_distribute_tensor() -> bool:
    return any(frame.f_code is distribute_tensor.__code__ for frame in frames())


def is_parallel_loss(result: Any) -> bool:
    """Whether `loss_parallel` will compute its gradient."""
    if not type(result.grad_fn).__name__.startswith("NllLoss"):
        return False
    return torch.ops.aten.nll_loss_backward.default in DTensor._op_dispatcher._custom_op_handlers


def calling(method: Callable[..., Any], stand_ins: dict[Any, Any]) -> Callable[..., Any]:
    """A copy of a method of DTensor's, which applies stand-ins in the place of those Functions."""
    return with_globals(method, {getattr(x, "__name__", ""): y for x, y in stand_ins.items()})


def same_dtensor(tensor: Any) -> Any:
    """An instance of DTensor itself on the same shard, for use beneath autograd."""
    kind: Any = DTensor
    return kind(tensor._local_tensor, tensor._spec, requires_grad=False)


def take_over_from(tensor: Any, edited: Any) -> Any:
    """Brings back what an operation in place has done to `same_dtensor(tensor)`."""
    tensor._local_tensor, tensor._spec = edited._local_tensor, edited._spec
    return tensor
