"""Values that the fused CPU kernel gets wrong. They show in the lse, which is cheap to read."""

from __future__ import annotations

import math
from itertools import chain

import torch
from torch import Tensor

from ..._problem import Problem, compact, present
from ..lse_limits import LARGEST_LSE

_FEW = 256  # numbers that Python reads faster than torch reduces them


def _as_numbers(lse: Tensor) -> list[float] | None:
    if lse.numel() > _FEW:
        return None
    return list(chain.from_iterable(chain.from_iterable(lse.tolist())))


def lse_is_too_coarse(problem: Problem) -> bool:
    """Whether the backward kernel would rebuild wrong weights. True for NaN too."""
    lse, limit = present(problem.saved.lse), LARGEST_LSE[problem.q.dtype]
    few = _as_numbers(lse)
    if (lse.abs().amax().item() if few is None else math.hypot(*few)) <= limit:
        return False
    return not lse.nan_to_num(torch.inf, torch.inf, neginf=0.0).abs_().max().item() <= limit


def may_have_lost_nan(problem: Problem, lse: Tensor) -> bool:
    """Whether the forward kernel may have given numbers for a row that should be NaN.

    Its scalar maximum skips NaN, so it takes such a row for one without a key and reports an lse
    of 0. Its vector exp turns the NaN of inf - inf into a number, which leaves an lse of inf.
    """
    few = _as_numbers(lse)
    if few is None:
        is_usual = lse.count_nonzero().item() == lse.numel() and lse.amax().item() < torch.inf
    else:
        is_usual = all(few) and sum(few) < torch.inf
    if is_usual:
        return False
    # 0 is also the true lse of, say, a zero query with one key.
    return bool(lse.isposinf().any()) or not _scores_are_finite(problem, lse.dtype)


def _scores_are_finite(problem: Problem, dtype: torch.dtype) -> bool:
    def largest(tensor: Tensor) -> float:
        return torch.stack(compact(tensor).aminmax()).abs().max().item()

    bound = largest(problem.q) * largest(problem.k) * problem.q.shape[-1]
    bound *= max(1.0, abs(problem.scale))
    if problem.slopes is not None:
        bound += largest(problem.slopes)
    if problem.mask is not None and problem.mask.is_floating_point():
        bound += compact(problem.mask).max().clamp(min=0).item()
    return bound < torch.finfo(dtype).max
