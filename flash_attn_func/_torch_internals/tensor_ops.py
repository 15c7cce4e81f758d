"""Private operations on tensors, each with a public way to the same result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .lookup import private

Function = TypeVar("Function", bound=Callable[..., Any])

_version = private("torch.Tensor._version", "checking repeated offsets only once")
_base = private("torch.Tensor._base", "learned slopes with dropout in a reentrant checkpoint")
_assert_async = private("torch._assert_async", "checking values without waiting for the device")
_softmax_backward = private("torch._softmax_backward_data", "a faster tiled engine")
_disable_dynamo = private("torch._disable_dynamo", "a faster import", torch.compiler.disable)


def version(tensor: Tensor) -> object:
    """Changes when the tensor, or a view of it, is changed in place."""
    return _version.__get__(tensor) if _version else object()


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is known to be a view of, else itself."""
    base = _base.__get__(tensor) if _base else None
    return tensor if base is None else base


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail if a one-element tensor is False, without waiting for the device."""
    if _assert_async:
        _assert_async(condition, message)
    elif not condition.is_meta and not condition:
        raise RuntimeError(message)


def softmax_backward(cotangent: Tensor, probabilities: Tensor, out: Tensor) -> Tensor:
    """P * (X - rowsum(P * X)) in one pass over memory. All three tensors are contiguous."""
    if _softmax_backward:
        return _softmax_backward(cotangent, probabilities, -1, probabilities.dtype, grad_input=out)
    weighted = torch.mul(cotangent, probabilities, out=out)
    return weighted.addcmul_(probabilities, weighted.sum(-1, keepdim=True), value=-1)


def wants_tensors(flop_formula: Function) -> Function:
    """Have FlopCounterMode pass a custom formula the tensors rather than their shapes."""
    vars(flop_formula)["_get_raw"] = True
    return flop_formula


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, but Dynamo is imported at the first call rather than now."""
    return cast(Function, _disable_dynamo(function))
