"""The operations of a program that Triton lacks, or gives another meaning.

`_mods/program/operations.py` has the meanings. None of these calls libdevice, which the interpreter
cannot run, so what is tested is what a GPU gets. Those whose result is often a whole number, which
a cast or a floor may follow, work in float64.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from .scores import scaled_tanh

_LOG10_E = tl.constexpr(math.log10(math.e))
_PI = tl.constexpr(math.pi)
_TAN_PI_8 = tl.constexpr(math.tan(math.pi / 8))
_WHOLE_FROM = tl.constexpr(2.0**23)  # every float32 from here on is an integer
_EXACT_QUOTIENT = tl.constexpr(2.0**26)  # its product with a float32 is exact in float64


@triton.jit
def _has_sign(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True) < 0


@triton.jit
def _signed_as(magnitude: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(_has_sign(x), magnitude * -1.0, magnitude)


@triton.jit
def times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a == 0) | (b == 0), 0.0, a * b)


@triton.jit
def round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    """To the nearest, ties to even, which the interpreter's cast is not."""
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits + (0x7FFF + ((bits >> 16) & 1))) & -0x10000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    base = tl.abs(a)
    result = tl.exp2(b.to(tl.float64) * tl.log2(base.to(tl.float64))).to(tl.float32)
    result = tl.where((b == 0) | (base == 1), 1.0, result)
    is_whole = tl.floor(b) == b
    is_odd = is_whole & (tl.floor(b * 0.5) != b * 0.5)
    result = tl.where(is_odd, _signed_as(result, a), result)
    return tl.where((a < 0) & (base < float("inf")) & (tl.floor(b) != b), float("nan"), result)


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Exact for quotients up to 2^52, which it takes out in two parts."""
    rest, divisor = tl.abs(a).to(tl.float64), tl.abs(b).to(tl.float64)
    coarse = divisor * _EXACT_QUOTIENT
    rest = rest - tl.floor(rest / coarse) * coarse
    rest = rest - tl.floor(rest / divisor) * divisor
    return tl.where(tl.abs(a) < tl.abs(b), a, _signed_as(rest.to(tl.float32), a))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x * (1 / 8) + 1.0
    for n in tl.static_range(6):
        series = series * x * (1.0 / (7 - n)) + 1.0
    return tl.where(tl.abs(x) < 0.5, series * x, tl.exp(x) - 1.0)


@triton.jit
def expm1_of_double(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of exp(x)."""
    rounded = tl.exp(x)
    correction = tl.where(tl.abs(x) < 1, x / tl.log(rounded), 1.0)
    return tl.where(rounded == 1, x, (rounded - 1.0) * correction)


@triton.jit
def tanh_of_double(x: tl.tensor) -> tl.tensor:
    less_one = expm1_of_double(-2.0 * tl.abs(x))
    return _signed_as(tl.abs(less_one) / (2.0 + less_one), x)


@triton.jit
def log10(x: tl.tensor) -> tl.tensor:
    return (tl.log(x.to(tl.float64)) * tl.full((1, 1), _LOG10_E, tl.float64)).to(x.dtype)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = 1.0 + x
    correction = tl.where(x < _WHOLE_FROM, x / (rounded - 1.0), 1.0)
    return tl.where(rounded == 1, x, tl.log(rounded) * correction)


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    """Turns the angle to within pi / 8 of zero, where its series is short."""
    size = tl.abs(x)
    is_steep, is_flat = size * _TAN_PI_8 > 1, size < _TAN_PI_8
    t = tl.where(is_flat, size, tl.where(is_steep, -1.0 / size, (size - 1.0) / (size + 1.0)))
    series = tl.full(x.shape, 1 / 17, tl.float32)
    for n in tl.static_range(8):
        series = 1.0 / (15 - 2 * n) - series * t * t
    return _signed_as(series * t + tl.where(is_flat, 0.0, tl.where(is_steep, _PI / 2, _PI / 4)), x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return scaled_tanh(x, 1.0, False)


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    whole_from: tl.constexpr = 2.0**52 if x.dtype == tl.float64 else _WHOLE_FROM
    size = tl.abs(x)
    return tl.where(size < whole_from, _signed_as((size + whole_from) - whole_from, x), x)


@triton.jit
def _divide_down(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, ...]:
    """The quotient and the remainder. Triton rounds towards zero, and leaves a divisor of 0, and
    the least integer over -1, undefined."""
    is_safe = (b > 0) | (b < -1)
    divisor = tl.where(is_safe, b, 1)
    quotient = a // divisor
    rest = a - quotient * divisor
    is_above = (rest != 0) & ((rest ^ divisor) < 0)
    quotient = tl.where(is_safe, tl.where(is_above, quotient - 1, quotient), -a)
    return quotient, tl.where(is_above, rest + divisor, rest)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    quotient, _rest = _divide_down(a, b)
    return quotient


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    _quotient, rest = _divide_down(a, b)
    return rest


@triton.jit
def integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    square, rest = tl.broadcast(base, exponent)
    result = tl.full(square.shape, 1, tl.int64)
    for _ in range(63):
        result = tl.where((rest & 1) != 0, result * square, result)
        square, rest = square * square, rest >> 1
    return tl.where((exponent >= 0) | (tl.abs(base) == 1), result, 0)


@triton.jit
def shift_left(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where((count & 63) == count, a << (count & 63), 0)


@triton.jit
def shift_right(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    return a >> tl.where((count & 63) == count, count, 63)


@triton.jit
def to_int(x: tl.tensor) -> tl.tensor:
    """The compiler takes the conversion of a float that no int can hold for undefined."""
    return tl.where(tl.abs(x) < 2.0**63, x, 0.0).to(tl.int64)
