"""Lengths, distances and deviations. At a length of zero every derivative is zero, as in torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Axes = int | Sequence[int] | None

# torch.cdist's compute_mode, and the size above which its default takes a matrix product.
_ALWAYS_BY_PRODUCT, _NEVER_BY_PRODUCT = 1, 2
_MOST_ROWS_BY_DIFFERENCES = 25


def _power(x: Tensor, exponent: float) -> Tensor:
    """For x >= 0. The infinite slope at 0 must not meet the zero that masks it."""
    is_zero = x == 0
    at_zero = 0.0 if exponent > 0 else math.inf
    return x.masked_fill(is_zero, 1.0).pow(exponent).masked_fill(is_zero, at_zero)


def _squared_size(x: Tensor) -> Tensor:
    return x.real.square() + x.imag.square() if x.is_complex() else x.square()


def vector_norm(
    input: Tensor,
    ord: float = 2,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    x = input if dtype is None else input.to(torch.promote_types(dtype, input.dtype))
    # A DTensor takes an empty list of axes for none, and a plain tensor for all.
    axes: Any = tuple(range(x.dim())) if dim in (None, (), []) else dim
    if ord == 2:
        return _power(_squared_size(x).sum(axes, keepdim), 0.5)
    size = _power(_squared_size(x), 0.5) if x.is_complex() else x.abs()
    if ord == 0:
        return size.sign().sum(axes, keepdim)
    if math.isinf(ord):
        return size.amax(axes, keepdim) if ord > 0 else size.amin(axes, keepdim)
    return _power(_power(size, ord).sum(axes, keepdim), 1 / ord)


def norm(
    input: Tensor,
    p: float | None = 2,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return vector_norm(input, 2 if p is None else p, dim, keepdim, dtype=dtype)


def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if ord == "fro":
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) == 2:  # of the singular values
        return torch.linalg.matrix_norm(input, ord, dim, keepdim, dtype=dtype)
    summed, compared = dim if abs(ord) == 1 else dim[::-1]
    sums = vector_norm(input, 1, summed, keepdim=True, dtype=dtype)
    extreme = vector_norm(sums, math.copysign(math.inf, ord), compared, keepdim=True)
    return extreme if keepdim else extreme.squeeze(tuple(dim))


def linalg_norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    axes = [dim] if isinstance(dim, int) else list(range(input.dim()) if dim is None else dim)
    if ord is None:
        return vector_norm(input, 2, axes, keepdim, dtype=dtype)
    if isinstance(ord, str) or len(axes) == 2:
        return matrix_norm(input, ord, axes, keepdim, dtype=dtype)
    return vector_norm(input, ord, axes, keepdim, dtype=dtype)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return vector_norm(input - other, p)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    is_large = max(x1.shape[-2], x2.shape[-2]) > _MOST_ROWS_BY_DIFFERENCES
    by_product = compute_mode == _ALWAYS_BY_PRODUCT or (
        is_large and compute_mode != _NEVER_BY_PRODUCT
    )
    if p != 2 or not by_product:
        return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    squares = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2)
    return _power((squares - 2 * x1 @ x2.mT).clamp_min(0), 0.5)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return vector_norm(input[first] - input[second], p, -1)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = (
        x / vector_norm(x, 2, dim, keepdim=True).clamp_min(eps)
        for x in torch.broadcast_tensors(x1, x2)
    )
    return (x1 * x2).sum(dim)


def std(*args: Any, **kwargs: Any) -> Tensor:
    return _power(torch.var(*args, **kwargs), 0.5)


def std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(*args, **kwargs)
    return _power(variance, 0.5), mean
