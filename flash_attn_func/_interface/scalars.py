"""Scalar arguments as people write them, turned into plain Python values."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from .._problem import UNBOUNDED
from .._torch_internals import is_vmapped, may_carry_derivative
from .._torch_internals.tracers import is_jit_tracing

LONGEST = 2**31 - 1  # no sequence is longer: kernels count tokens in int32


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
        if is_jit_tracing():  # other tracers refuse to read it, or keep it symbolic
            raise TypeError(
                f"{name} must be a Python number under torch.jit.trace, which would keep this "
                f"value for all later calls, got {describe(value)}. A size is a tensor there too; "
                "if it never changes, pass int(size)"
            )
        return value.item()
    return value.item() if getattr(value, "size", None) == 1 else value


def as_float(name: str, value: object) -> float:
    if type(value) is float:
        return float(value)
    number = _item(name, value)
    if not isinstance(number, (numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be a number, got {describe(number)}")
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{name} must fit a float, got {number}") from None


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


def as_size(name: str, value: object) -> int:
    """`as_int` for a size of a tensor, which torch.jit.trace follows as a 0-d tensor."""
    if isinstance(value, Tensor) and is_jit_tracing():
        return value  # type: ignore[return-value]
    return as_int(name, value)


def as_bool(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    value = _item(name, value)
    if not isinstance(value, torch.SymBool) and value not in (None, 0, 1):
        raise TypeError(f"{name} must be True or False, got {describe(value)}")
    return bool(value)


def as_dropout_p(value: object) -> float:
    probability = 0.0 if value is None else as_float("dropout_p", value)
    if not 0.0 <= probability < 1.0:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {probability}")
    return probability


def as_window(window_size: Any, causal: object) -> tuple[int, int]:
    if window_size is None:
        return UNBOUNDED, 0 if as_bool("causal", causal) else UNBOUNDED
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError(
            f"window_size must be a pair (left, right), got {describe(window_size)}"
        ) from None
    if as_bool("causal", causal):
        _window_side(right)  # which must still be valid
        right = 0
    if type(left) is type(right) is int and left >= UNBOUNDED and right >= UNBOUNDED:
        return left, right
    return _window_sides(left, right)


def _window_sides(given_left: object, given_right: object) -> tuple[int, int]:
    left, right = _window_side(given_left), _window_side(given_right)
    if left >= 0 and right >= 0:
        return left, right
    # FlashAttention-4 writes None for no bound, and moves the diagonal by a negative side.
    if given_left is None or given_right is None:
        may_be_moved = (given_left is not None and left < 0) or (
            given_right is not None and right < 0
        )
    else:
        may_be_moved = min(left, right) < UNBOUNDED and left + right >= 0
    if may_be_moved:
        raise ValueError(
            f"window_size=({given_left}, {given_right}) is ambiguous, as FlashAttention-4 reads it "
            "as a moved diagonal. For no bound, write -1 and no None. To move the "
            "diagonal, use flash_attn_func's q_offset"
        )
    return left if left >= 0 else UNBOUNDED, right if right >= 0 else UNBOUNDED


def _window_side(value: object) -> int:
    if value is None or (isinstance(value, float) and value == math.inf):
        return UNBOUNDED
    return as_int("window_size", value)
