"""When a gradient is a sum of so many parts that float32 would lose the small ones."""

from __future__ import annotations

import math

import torch

from .._problem import ROLES, Problem, accumulation_dtype, named

MOST_ADDITIONS = 256  # to one float32; a running sum's error grows with their number


def sum_dtype(problem: Problem, name: str, rows_at_once: int) -> torch.dtype:
    """For this input's gradient, to which a kernel adds so many query rows at a time."""
    if problem.q.is_mps or not _is_long_sum(problem, name, rows_at_once):  # MPS has no float64
        return accumulation_dtype(problem.q.dtype)
    return torch.float64


def _is_long_sum(problem: Problem, name: str, rows_at_once: int) -> bool:
    role = ROLES.get(name)  # a captured tensor has none
    if role in ("sequences", None):
        return True  # one element may sum millions of pairs, one by one
    x, (*batch, tokens, heads, _) = named(problem.inputs[0])[name], problem.q.shape
    additions = sharers = math.prod(batch) // math.prod(x.shape[:-3])
    if role == "scores":
        mask_heads, mask_rows = x.shape[-3:-1]
        additions *= heads // mask_heads * math.ceil(tokens / mask_rows / rows_at_once)
    elif role == "keys" and sharers > 1:  # within one batch row, kernels carry these sums
        additions *= math.ceil(tokens * heads / x.shape[-2] / rows_at_once)
    return additions > MOST_ADDITIONS
