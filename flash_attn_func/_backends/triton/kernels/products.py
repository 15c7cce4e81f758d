"""The matrix products. Tiles of tokens are (tokens, dim), and tiles of weights (own, other)."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def products(own: tl.tensor, other: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(own, tl.trans(other), input_precision=PRECISION)


@triton.jit
def add_products(
    total: tl.tensor, own: tl.tensor, other: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + own other'."""
    return tl.dot(own, tl.trans(other), total, input_precision=PRECISION)


@triton.jit
def accumulate(
    total: tl.tensor, weights: tl.tensor, other: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + weights other."""
    return tl.dot(weights.to(other.dtype), other, total, input_precision=PRECISION)
