"""The insides of DTensor. Importing this is slow, unless a DTensor exists already."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor

from .interception import with_globals
from .lookup import private

_FEATURE = "exact derivatives of DTensors"

# Each takes its tensor first, and saves none.
FromLocal = private("torch.distributed.tensor._api._FromTorchTensor", _FEATURE)
ToLocal = private("torch.distributed.tensor._api._ToTorchTensor", _FEATURE)
Redistribute = private("torch.distributed.tensor._api.Redistribute", _FEATURE)

# Forward mode asks the first of a tangent and its primal. If it is false, it copies the tangent
# into the result of the second.
FITS_AS_TANGENT = private("torch.ops.aten._has_same_storage_numel.default", _FEATURE)
NEW_TANGENT = private("torch.ops.aten._new_zeros_with_same_feature_meta.default", _FEATURE)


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
