"""Scalar arguments as people write them, turned into plain Python values."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from .._problem import UNBOUNDED
from .._torch_internals import is_vmapped, may_carry_derivative

_WIDEST_WINDOW = 2**31 - 1


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return repr(value)


def _item(name: str, value: Any) -> Any:
    """Unwrap a one-element tensor or NumPy value, unless that would drop a derivative."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or is_vmapped(value):
            raise TypeError(f"{name} must be one number for the whole call, got {describe(value)}")
        if may_carry_derivative(value):
            raise TypeError(f"{name} has no derivative: pass a number, not {describe(value)}")
        return value.item()
    return value.item() if getattr(value, "size", None) == 1 else value


def as_float(name: str, value: Any) -> float:
    if type(value) is not float:
        value = _item(name, value)
        if not isinstance(value, (numbers.Real, torch.SymFloat, torch.SymInt)):
            raise TypeError(f"{name} must be a number, got {describe(value)}")
    return float(value)


def as_int(name: str, value: Any) -> int:
    """A SymInt stays symbolic."""
    if type(value) is int:
        return value
    value = _item(name, value)
    if isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and float(value) % 1 == 0):
        raise TypeError(f"{name} must be an integer, got {describe(value)}")
    return int(value)  # type: ignore[call-overload]


def as_bool(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    value = _item(name, value)
    if not isinstance(value, torch.SymBool) and value not in (None, 0, 1):
        raise TypeError(f"{name} must be True or False, got {describe(value)}")
    return bool(value)


def as_dropout_p(value: Any) -> float:
    probability = 0.0 if value is None else as_float("dropout_p", value)
    if not 0.0 <= probability < 1.0:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {probability}")
    return probability


def as_softcap(value: Any) -> float:
    cap = 0.0 if value is None else as_float("softcap", value)
    if not cap >= 0.0:
        raise ValueError(f"softcap must be positive, or 0 for none, got {cap}")
    return 0.0 if cap == math.inf else cap


def as_scale(value: Any) -> float:
    scale = as_float("softmax_scale", value)
    if not math.isfinite(scale):
        raise ValueError(f"softmax_scale must be finite, got {scale}")
    return scale


def as_window(window_size: Any, causal: Any) -> tuple[int, int]:
    left = right = UNBOUNDED
    if window_size is not None:
        try:
            left, right = window_size
        except (TypeError, ValueError):
            raise TypeError(
                f"window_size must be a pair (left, right), got {describe(window_size)}"
            ) from None
        left, right = _window_side(left), _window_side(right)
    return left, 0 if as_bool("causal", causal) else right


def _window_side(value: Any) -> int:
    if value is None or (isinstance(value, float) and value == math.inf):
        return UNBOUNDED
    side = as_int("window_size", value)
    return side if 0 <= side < _WIDEST_WINDOW else UNBOUNDED
