"""What forward mode asks of a tensor's operators, and DTensor lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from ..._torch_internals.dtensor import FITS_AS_TANGENT, NEW_TANGENT, same_dtensor, take_over_from

_REDUCTIONS = torch.ops.aten.sum.dim_IntList, torch.ops.aten.mean.dim


def dispatch(func: Any, args: Any, kwargs: dict[str, Any], keep: Callable[[Tensor], Tensor]) -> Any:
    """An operator on instances of a subclass of DTensor, which `keep` gives to each new result."""
    if func is FITS_AS_TANGENT:
        return all(isinstance(x, DTensor) for x in args)
    if func is NEW_TANGENT:
        return _new_tangent(*args, **kwargs)
    # The kernels for zero tangents call composite operators, first to find a result's shape.
    if func.overloadpacket is torch.ops.aten.to and kwargs.get("device") == torch.device("meta"):
        return torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device="meta")
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if func in _REDUCTIONS and len(args) > 1 and args[1] == []:  # torch's formulas mean every axis
        args = args[0], list(range(args[0].dim())), *args[2:]
    mesh = next(x for x in _flat([args, [*kwargs.values()]]) if isinstance(x, DTensor)).device_mesh
    originals: dict[int, Tensor] = {}

    def for_torch(x: Tensor) -> Tensor:
        if not isinstance(x, DTensor):
            return _replicated_if_zero(x, mesh)
        originals[id(plain := same_dtensor(x))] = x
        return plain

    def for_caller(x: Tensor) -> Tensor:
        return take_over_from(originals[id(x)], x) if id(x) in originals else keep(x)

    given = _mapped(for_torch, args)
    named = {name: _mapped(for_torch, value) for name, value in kwargs.items()}
    return _mapped(for_caller, func(*given, **named))


def _replicated_if_zero(tensor: Tensor, mesh: Any) -> Tensor:
    """torch's formulas take plain zeros for a missing tangent. Any other mixture stays an error."""
    if tensor.dim() == 0 or tensor.any():
        return tensor
    with torch.no_grad():
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def _new_tangent(tangent: Tensor, primal: Tensor, self_num_batch_dims: int = 0) -> Tensor:
    """Zeros that are laid out as the primal, with the tangent's mapped axes in front."""
    if not isinstance(primal, DTensor):
        raise TypeError("the tangent of a plain tensor must not be a DTensor")
    zeros = torch.zeros_like(primal)
    for size in reversed(tangent.shape[:self_num_batch_dims]):
        zeros = torch.stack([zeros] * size)
    return zeros


def _flat(values: Any) -> list[Any]:
    return [x for v in values for x in _flat(v)] if isinstance(values, (tuple, list)) else [values]


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return type(value)([_mapped(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value
