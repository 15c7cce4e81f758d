"""Private operations on tensors, each with a public way to the same result."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .lookup import proven, sample, shortcut

Function = TypeVar("Function", bound=Callable[..., Any])


def _counts_changes(version: Any) -> bool:
    tensor = sample(2)
    before, again = version.__get__(tensor), version.__get__(tensor[None])
    tensor[None].neg_()
    return bool(before == again < version.__get__(tensor))


def _finds_bases(base: Any) -> bool:
    tensor = sample(2).clone()
    return base.__get__(tensor[None][0]) is tensor and base.__get__(tensor.clone()) is None


def _raises_if_false(check: Callable[[Tensor, str], None]) -> bool:
    check(sample(1) == 0, "holds")
    try:
        check(sample(1) != 0, "fails")
    except RuntimeError as error:
        return "fails" in str(error)
    return False


def _disabled_when_called(function: Callable[..., Any]) -> Callable[..., Any]:
    disabled = cache(lambda: torch.compiler.disable(function))
    return wraps(function)(lambda *args, **kwargs: disabled()(*args, **kwargs))


_version = proven("torch.Tensor._version", "checking repeated offsets only once", _counts_changes)
_base = proven(
    "torch.Tensor._base", "learned slopes with dropout in a reentrant checkpoint", _finds_bases
)
_assert_async = proven(
    "torch._assert_async", "checking values without waiting for the device", _raises_if_false
)
_softmax_backward = shortcut("torch._softmax_backward_data")
_disable_dynamo = shortcut("torch._disable_dynamo", _disabled_when_called)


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
