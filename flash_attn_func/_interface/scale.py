"""The two numbers that shape the scores, softmax_scale and softcap, as kernels can take them."""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends.registry import HALF_TYPES_ONLY
from .._problem import accumulation_dtype
from .._settings import this_thread
from .._torch_internals import may_carry_derivative
from .._torch_internals.tracers import is_readable
from .scalars import as_float, describe

_FLOAT32, _FLOAT64 = torch.finfo(torch.float32), torch.finfo(torch.float64)


def _score_limits(dtype: torch.dtype) -> torch.finfo:
    return _FLOAT64 if dtype is torch.float64 else _FLOAT32


def as_scale(name: str, value: object, dtype: torch.dtype) -> float:
    scale = as_float(name, value)
    if not abs(scale) <= _score_limits(dtype).max:
        raise ValueError(f"{name} must be finite in {accumulation_dtype(dtype)}, got {scale}")
    return scale


def underflows(scale: float, dtype: torch.dtype) -> bool:
    """A kernel would take it for 0, and multiply a hidden score of -inf by it."""
    return 0.0 < abs(scale) < _score_limits(dtype).tiny


def as_softcap(value: object, dtype: torch.dtype) -> float:
    cap = 0.0 if value is None else as_float("softcap", value)
    if cap == 0.0:
        return 0.0
    if not cap > 0.0:
        raise ValueError(f"softcap must be positive, or 0 for none, got {cap}")
    # Kernels divide by it. Past these bounds it leaves the scores alone, or 0 to within rounding.
    limits = _score_limits(dtype)
    smallest = limits.tiny / limits.eps
    return 0.0 if cap > 1 / smallest else max(cap, smallest)


def with_scale(
    q: Tensor, k: Tensor, v: Tensor, scale: object, has_dropout: bool
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Move into q a scale that kernels cannot take. Half types may come back in float32."""
    if isinstance(scale, Tensor):
        if scale.numel() != 1 or scale.is_complex():
            raise ValueError(f"softmax_scale must be one real number, got {describe(scale)}")
        wide = accumulation_dtype(q.dtype)
        # A checkpoint's two runs may differ in requires_grad, and must draw one dropout mask.
        if q.dtype is wide or has_dropout or not _is_plain_number(scale):
            if this_thread.settings.backend in HALF_TYPES_ONLY:  # which get the rounded product
                return (q * scale.reshape(()).to(q.device)).to(q.dtype), k, v, 1.0
            # In a half type, the product's rounding would grow with the scores.
            return q.to(wide) * scale.reshape(()).to(q.device), k.to(wide), v.to(wide), 1.0
    number = as_scale("softmax_scale", scale, q.dtype)
    return (q * number, k, v, 1.0) if underflows(number, q.dtype) else (q, k, v, number)


def _is_plain_number(scale: Tensor) -> bool:
    return scale.is_cpu and is_readable(scale) and not may_carry_derivative(scale)
