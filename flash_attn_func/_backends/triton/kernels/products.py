"""The matrix products. Tiles of tokens are (tokens, dim), and tiles of weights (own, other)."""

from __future__ import annotations

import triton
import triton.language as tl

from ..target import interpreting

_INTERPRETED = tl.constexpr(interpreting())


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """The nearest TF32 number, and the rest."""
    big = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return big, x - big


@triton.jit
def add_score_products(
    total: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    PRECISION: tl.constexpr,
    BY_KEY: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """total + own other', whose edge tiles have the same bits by query and by key. Triton's own
    tf32x3 starts with the rest of `own`, whichever side that is."""
    if EDGE and PRECISION == "tf32x3":
        own_big, own_rest = _split(own)
        other_big, other_rest = _split(tl.trans(other))
        if BY_KEY:
            small = tl.dot(own_big, other_rest, input_precision="tf32")
            small = tl.dot(own_rest, other_big, small, input_precision="tf32")
        else:
            small = tl.dot(own_rest, other_big, input_precision="tf32")
            small = tl.dot(own_big, other_rest, small, input_precision="tf32")
        small = tl.where(small == small, small, 0.0)  # the rest of an infinity is NaN
        total = tl.dot(own_big, other_big, small, input_precision="tf32") + total
    elif EDGE and (_INTERPRETED and PRECISION == "ieee"):  # NumPy's order of sums varies by place
        terms = own.to(tl.float64)[:, None, :] * other.to(tl.float64)[None, :, :]
        total += tl.sum(terms, 2).to(tl.float32)
    else:
        total = tl.dot(own, tl.trans(other), total, input_precision=PRECISION)
    return total


@triton.jit
def score_products(
    own: tl.tensor, other: tl.tensor,
    PRECISION: tl.constexpr, BY_KEY: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    zeros = tl.zeros((own.shape[0], other.shape[0]), tl.float32)
    return add_score_products(zeros, own, other, PRECISION, BY_KEY, EDGE)


@triton.jit
def as_multiplied(x: tl.tensor, dtype: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """x with as many digits as a tensor core keeps. Two conversions would cost as much as exp."""
    if PRECISION == "tf32" or dtype != tl.float32:
        big = x * (2.0**16 if dtype == tl.bfloat16 else 2.0**13)
        x = (big + x) - big
    return x


@triton.jit
def accumulate(
    total: tl.tensor, weights: tl.tensor, other: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + weights other."""
    return tl.dot(weights.to(other.dtype), other, total, input_precision=PRECISION)
