"""Every operation of a program: what it takes, what it means, and its derivative.

A derivative is written here alone, as more operations. So a back end only evaluates them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .graph import FLOATING, Kind, Operand, Value, apply, where


class Operation(NamedTuple):
    signatures: tuple[tuple[Kind, ...], ...]
    meaning: Callable[..., Tensor]  # on any values, it neither raises nor traps
    # tangent(result, *operands, *their tangents), for a floating result. None is zero.
    tangent: Callable[..., Value] | None = None


def _of(count: int, *kinds: Kind) -> tuple[tuple[Kind, ...], ...]:
    return tuple((kind,) * count for kind in kinds)


_ONE_REAL, _TWO_REALS = _of(1, *FLOATING), _of(2, *FLOATING)


def _times(a: Value, b: Operand) -> Value:
    """For a slope that can be infinite where the tangent is zero, as in sqrt(relu(x))."""
    return apply("times", a, b)


def _elementary(
    meaning: Callable[..., Tensor], slope: Callable[[Value, Value], Value]
) -> Operation:
    """`slope` takes the result and the operand."""
    return Operation(_ONE_REAL, meaning, lambda y, x, t: t * slope(y, x))


def _singular(meaning: Callable[..., Tensor], slope: Callable[[Value, Value], Value]) -> Operation:
    return Operation(_ONE_REAL, meaning, lambda y, x, t: _times(t, slope(y, x)))


def _rounding_to(dtype: torch.dtype) -> Operation:
    return Operation(_of(1, "float"), lambda x: x.to(dtype).to(x.dtype), lambda y, x, t: t)


def _extremum_tangent(first_wins: Value, a: Value, b: Value, ta: Value, tb: Value) -> Value:
    return where(apply("equal", a, b), (ta + tb) * 0.5, where(first_wins, ta, tb))


def _power_tangent(y: Value, a: Value, b: Value, ta: Value, tb: Value) -> Value:
    in_base = _times(ta, _times(b, apply("power", a, b - 1)))
    return in_base + _times(tb, _times(y, where(apply("equal", a, 0), 0, apply("log", a))))


def _by_any_divisor(divide: Callable[..., Tensor], by_minus_one: int) -> Callable[..., Tensor]:
    """A processor traps on a divisor of 0, and on the least integer over -1."""

    def meaning(a: Tensor, b: Tensor) -> Tensor:
        is_safe = (b > 0) | (b < -1)
        return torch.where(is_safe, divide(a, torch.where(is_safe, b, 1)), a * by_minus_one)

    return meaning


_NUMBERS, _BITS = _of(2, "int", *FLOATING), _of(2, "bool", "int")

OPERATIONS: dict[str, Operation] = {
    "add": Operation(_NUMBERS, torch.add, lambda y, a, b, ta, tb: ta + tb),
    "subtract": Operation(_NUMBERS, torch.sub, lambda y, a, b, ta, tb: ta - tb),
    "multiply": Operation(_NUMBERS, torch.mul, lambda y, a, b, ta, tb: ta * b + a * tb),
    "negate": Operation(_of(1, "int", *FLOATING), torch.neg, lambda y, x, t: -t),
    "abs": Operation(
        _of(1, "int", *FLOATING), torch.abs, lambda y, x, t: where(x > 0, t, where(x < 0, -t, 0))
    ),
    # NaN wins either.
    "minimum": Operation(
        _NUMBERS, torch.minimum, lambda y, a, b, *t: _extremum_tangent(a < b, a, b, *t)
    ),
    "maximum": Operation(
        _NUMBERS, torch.maximum, lambda y, a, b, *t: _extremum_tangent(a > b, a, b, *t)
    ),
    "divide": Operation(
        _TWO_REALS, torch.div, lambda y, a, b, ta, tb: _times(ta - _times(tb, y), 1 / b)
    ),
    # A product that is 0 if either factor is, whatever the other.
    "times": Operation(
        _TWO_REALS,
        lambda a, b: (a * b).masked_fill_((a == 0) | (b == 0), 0.0),
        lambda y, a, b, ta, tb: _times(ta, b) + _times(a, tb),
    ),
    "power": Operation(_TWO_REALS, torch.pow, _power_tangent),
    "fmod": Operation(
        _TWO_REALS, torch.fmod, lambda y, a, b, ta, tb: ta - tb * apply("round", (a - y) / b)
    ),
    "exp": _singular(torch.exp, lambda y, x: y),
    "exp2": _singular(torch.exp2, lambda y, x: y * math.log(2)),
    "expm1": _singular(torch.expm1, lambda y, x: apply("exp", x)),
    "log": _singular(torch.log, lambda y, x: 1 / x),
    "log2": _singular(torch.log2, lambda y, x: math.log2(math.e) / x),
    "log10": _singular(torch.log10, lambda y, x: math.log10(math.e) / x),
    "log1p": _singular(torch.log1p, lambda y, x: 1 / (1 + x)),
    "sqrt": _singular(torch.sqrt, lambda y, x: 0.5 / y),
    "sin": _elementary(torch.sin, lambda y, x: apply("cos", x)),
    "cos": _elementary(torch.cos, lambda y, x: -apply("sin", x)),
    "atan": _elementary(torch.atan, lambda y, x: 1 / (1 + x * x)),
    "tanh": _elementary(torch.tanh, lambda y, x: 1 - y * y),
    "sigmoid": _elementary(torch.sigmoid, lambda y, x: y * (1 - y)),
    "erf": _elementary(torch.erf, lambda y, x: apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))),
    "floor": Operation(_ONE_REAL, torch.floor),
    "round": Operation(_ONE_REAL, torch.round),  # a half goes to the even neighbour
    "detach": Operation(_ONE_REAL, lambda x: x),
    "round_to_float32": _rounding_to(torch.float32),
    "round_to_float16": _rounding_to(torch.float16),
    "round_to_bfloat16": _rounding_to(torch.bfloat16),
    # It wraps. A negative exponent gives the true power, cut towards zero, and 0 for a base of 0.
    "integer_power": Operation(_of(2, "int"), torch.pow),
    # Both round down. A divisor of 0 gives any value.
    "floor_divide": Operation(_of(2, "int"), _by_any_divisor(torch.floor_divide, -1)),
    "remainder": Operation(_of(2, "int"), _by_any_divisor(torch.remainder, 0)),
    # A count outside 0 .. 63 shifts every bit out.
    "shift_left": Operation(_of(2, "int"), torch.bitwise_left_shift),
    "shift_right": Operation(_of(2, "int"), torch.bitwise_right_shift),
    "and": Operation(_BITS, torch.bitwise_and),
    "or": Operation(_BITS, torch.bitwise_or),
    "xor": Operation(_BITS, torch.bitwise_xor),
    "not": Operation(_of(1, "bool", "int"), torch.bitwise_not),
    "less": Operation(_NUMBERS, torch.lt),
    "less_equal": Operation(_NUMBERS, torch.le),
    "equal": Operation(_NUMBERS, torch.eq),
    "not_equal": Operation(_NUMBERS, torch.ne),
    "where": Operation(
        tuple(("bool", *pair) for pair in _of(2, "bool", "int", *FLOATING)),
        torch.where,
        lambda y, condition, a, b, _, ta, tb: where(condition, ta, tb),
    ),
    # The evaluator converts each result to its kind's dtype. A float is cut towards zero, and one
    # that no int can hold gives any value.
    "to_float": Operation(
        _of(1, "int", "double"), lambda x: x, lambda y, x, t: apply("to_float", t)
    ),
    "to_double": Operation(
        _of(1, "int", "float"), lambda x: x, lambda y, x, t: apply("to_double", t)
    ),
    "to_int": Operation(_of(1, "bool", *FLOATING), lambda x: x),
}
