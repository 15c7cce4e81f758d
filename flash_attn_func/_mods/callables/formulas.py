"""Each function of the vocabulary in terms of a program's operations, with torch's parameters.

The operands have one kind by the time that they arrive here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ..program import Value, apply, where

Formula = Callable[..., Value]
_SOFTPLUS_IS_LINEAR = 40.0  # from here on, to within float64's precision
_SQUARE_HIDES_ONE = 2.0**28  # likewise


def _constant(like: Value, number: int) -> Value:
    return like.graph.literal(number, like.kind)


def _unary(op: str) -> Formula:
    return lambda input: apply(op, input)


def _binary(op: str) -> Formula:
    return lambda input, other: apply(op, input, other)


def _reflected(formula: Formula) -> Formula:
    return lambda input, other: formula(other, input)


def _rounding(formula: Formula) -> Formula:
    return lambda input: formula(input) if input.is_floating else input


exp, expm1, log, log1p, sqrt = map(_unary, ("exp", "expm1", "log", "log1p", "sqrt"))
atan, tanh, erf, sigmoid, absolute = map(_unary, ("atan", "tanh", "erf", "sigmoid", "abs"))
equal, not_equal, floor = _binary("equal"), _binary("not_equal"), _unary("floor")


def _ceil(input: Value) -> Value:
    return -floor(-input)


def _trunc(input: Value) -> Value:
    return where(input < 0, _ceil(input), floor(input))


def _sign(input: Value) -> Value:
    negative = where(input < 0, _constant(input, -1), _constant(input, 0))
    return where(input > 0, _constant(input, 1), negative)


def _signs_differ(remainder: Value, divisor: Value) -> Value:
    return not_equal(remainder, 0) & apply("xor", remainder < 0, divisor < 0)


def _remainder(input: Value, other: Value) -> Value:
    if input.kind == "int":
        return apply("remainder", input, other)
    rest = apply("fmod", input, other)
    return where(_signs_differ(rest, other), rest + other, rest)


def _fmod(input: Value, other: Value) -> Value:
    if input.is_floating:
        return apply("fmod", input, other)
    rest = _remainder(input, other)
    return where(_signs_differ(rest, input), rest - other, rest)


def _floor_divide(input: Value, other: Value) -> Value:
    if input.kind == "int":
        return apply("floor_divide", input, other)
    rest = apply("fmod", input, other)
    towards_zero = apply("round", (input - rest) / other)
    quotient = where(_signs_differ(rest, other), towards_zero - 1, towards_zero)
    return where(equal(other, 0), apply("detach", input / other), quotient)


def _div(input: Value, other: Value, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return input / other
    if rounding_mode == "floor":
        return _floor_divide(input, other)
    if rounding_mode != "trunc":
        raise ValueError(f"rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    if input.is_floating:
        return _trunc(input / other)
    return _floor_divide(input - _fmod(input, other), other)


def _pow(input: Value, exponent: Value | int) -> Value:
    if isinstance(exponent, int):
        if exponent == 0:
            return _constant(input, 1)
        half = _pow(input, exponent // 2)
        return half * half * input if exponent % 2 else half * half
    return apply("power" if input.is_floating else "integer_power", input, exponent)


def _is_nan(input: Value) -> Value:
    return not_equal(input, input)


def _clamp(input: Value, min: Value | None = None, max: Value | None = None) -> Value:
    """At a bound, the derivative is the input's."""
    if not input.is_floating:
        input = input if min is None else apply("maximum", input, min)
        return input if max is None else apply("minimum", input, max)
    input = input if min is None else where((input < min) | _is_nan(min), min, input)
    return input if max is None else where((input > max) | _is_nan(max), max, input)


def _lerp(input: Value, end: Value, weight: Value) -> Value:
    """From the nearer end, so that it is exact at both."""
    step = end - input
    return where(absolute(weight) < 0.5, input + weight * step, end - step * (1 - weight))


def _hardtanh(input: Value, min_val: Value | float = -1.0, max_val: Value | float = 1.0) -> Value:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


def _softplus(input: Value, beta: Value | float = 1.0, threshold: Value | float = 20.0) -> Value:
    scaled = input * beta
    return where(scaled > threshold, input, log1p(exp(scaled)) / beta)


def _gelu(input: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return 0.5 * input * (1 + erf(input * math.sqrt(0.5)))
    if approximate != "tanh":
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    inner = math.sqrt(2 / math.pi) * (input + 0.044715 * input * input * input)
    return 0.5 * input * (1 + tanh(inner))


def _logaddexp(input: Value, other: Value) -> Value:
    larger, smaller = where(input < other, other, input), where(input < other, input, other)
    gap = where(_is_infinite(larger) & equal(input, other), 0, smaller - larger)
    return larger + log1p(exp(gap))


def _is_infinite(input: Value) -> Value:
    return equal(input, input) & ~_is_finite(input)


def _is_finite(input: Value) -> Value:
    return equal(input - input, 0)


def _is_negative(input: Value) -> Value:
    """True of -0.0 too."""
    return (input < 0) | (1 / input < 0)


def _atan2(input: Value, other: Value) -> Value:
    """Each form is used where its quotient is at most 1."""
    side = where(_is_negative(input), _constant(input, -1), _constant(input, 1))
    both_infinite = _is_infinite(input) & _is_infinite(other)
    at_origin = equal(input, 0) & equal(other, 0)
    slope = where(at_origin, 0, where(both_infinite, side * _sign(other), input / other))
    flat = atan(slope) + where(_is_negative(other), side * math.pi, 0)
    steep = side * (math.pi / 2) - atan(other / input)
    return where(absolute(input) > absolute(other), steep, flat)


def _hypot(input: Value, other: Value) -> Value:
    """In units of the longer side, so that no square overflows or vanishes."""
    longer = apply("detach", apply("maximum", absolute(input), absolute(other)))
    unit = where((longer > 0) & _is_finite(longer), longer, 1)
    a, b = input / unit, other / unit
    length = unit * sqrt(a * a + b * b)
    return where(
        _is_infinite(input), absolute(input), where(_is_infinite(other), absolute(other), length)
    )


def _asinh(input: Value) -> Value:
    size = where(input < 0, -input, input)
    small = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    magnitude = where(size > _SQUARE_HIDES_ONE, log(size) + math.log(2), small)
    return where(input < 0, -magnitude, magnitude)


def _acosh(input: Value) -> Value:
    excess = input - 1
    small = log1p(excess + sqrt(excess) * sqrt(input + 1))
    return where(input > _SQUARE_HIDES_ONE, log(input) + math.log(2), small)


def _half_exp(input: Value) -> Value:
    """It is finite a little beyond where exp is."""
    root = exp(0.5 * input)
    return 0.5 * root * root


def _sinh(input: Value) -> Value:
    large = _half_exp(input) - _half_exp(-input)
    return where(absolute(input) > 1, large, 0.5 * (expm1(input) - expm1(-input)))


def _cosine_of(sine: Value) -> Value:
    return sqrt((1 - sine) * (1 + sine))


_OWN_NAMES = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "atan")

FORMULAS: dict[str, Formula] = {
    **{name: _unary(name) for name in (*_OWN_NAMES, "tanh", "sigmoid", "erf", "abs")},
    "add": lambda input, other, *, alpha=1: input + other * alpha,
    "sub": lambda input, other, *, alpha=1: input - other * alpha,
    "rsub": lambda input, other, *, alpha=1: other - input * alpha,
    "mul": _binary("multiply"),
    "div": _div,
    "neg": _unary("negate"),
    "positive": lambda input: input,
    "sign": _sign,
    "square": partial(_pow, exponent=2),
    "pow": _pow,
    "rpow": _reflected(_pow),
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: 1 / sqrt(input),
    "floor_divide": lambda input, other: _floor_divide(input, other),
    "rfloordiv": _reflected(_floor_divide),
    "remainder": _remainder,
    "rmod": _reflected(_remainder),
    "fmod": _fmod,
    **dict.fromkeys(("minimum", "min"), _binary("minimum")),
    **dict.fromkeys(("maximum", "max"), _binary("maximum")),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "lerp": _lerp,
    "floor": _rounding(floor),
    "ceil": _rounding(_ceil),
    "trunc": _rounding(_trunc),
    "round": _rounding(_unary("round")),
    "frac": lambda input: input - _rounding(_trunc)(input),
    "tan": lambda input: apply("sin", input) / apply("cos", input),
    "asin": lambda input: _atan2(input, _cosine_of(input)),
    "acos": lambda input: _atan2(_cosine_of(input), input),
    "atan2": _atan2,
    "sinh": _sinh,
    "cosh": lambda input: _half_exp(input) + _half_exp(-input),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda input: 0.5 * (log1p(input) - log1p(-input)),
    "hypot": _hypot,
    "logaddexp": _logaddexp,
    "relu": lambda input: where(input <= 0, 0, input),
    "leaky_relu": lambda input, negative_slope=0.01: where(
        input > 0, input, input * negative_slope
    ),
    "elu": lambda input, alpha=1.0: where(input > 0, input, expm1(input) * alpha),
    "hardtanh": _hardtanh,
    "silu": lambda input: input * sigmoid(input),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid": lambda input: -_softplus(-input, threshold=_SOFTPLUS_IS_LINEAR),
    "lt": _binary("less"),
    "le": _binary("less_equal"),
    "gt": _reflected(_binary("less")),
    "ge": _reflected(_binary("less_equal")),
    "eq": equal,
    "ne": not_equal,
    "isnan": _is_nan,
    "isinf": _is_infinite,
    "isfinite": _is_finite,
    **{
        f"{family}_{op}": _binary(op)
        for family in ("bitwise", "logical")
        for op in ("and", "or", "xor")
    },
    **dict.fromkeys(("bitwise_not", "logical_not"), _unary("not")),
    "bitwise_left_shift": _binary("shift_left"),
    "bitwise_right_shift": _binary("shift_right"),
    "rlshift": _reflected(_binary("shift_left")),
    "rrshift": _reflected(_binary("shift_right")),
    "where": lambda condition, input, other: where(condition, input, other),
    "tensor_where": lambda input, condition, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    **dict.fromkeys(("clone", "contiguous"), lambda input: input),
    "detach": _rounding(_unary("detach")),
    "zeros_like": lambda input: _constant(input, 0),
    "ones_like": lambda input: _constant(input, 1),
    "full_like": lambda input, fill_value: fill_value,
    "new_zeros": lambda input, size: _constant(input, 0),
    "new_ones": lambda input, size: _constant(input, 1),
    "new_full": lambda input, size, fill_value: fill_value,
    "new_tensor": lambda input, data: _rounding(_unary("detach"))(data),
}
# The parameter that is a bool whatever the others are, by position and by name.
CONDITIONS = {
    "where": (0, "condition"),
    "tensor_where": (1, "condition"),
    "masked_fill": (1, "mask"),
}
