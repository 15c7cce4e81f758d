"""Holds a kernel's results against the tiled engine's.

The limits are several times a sound kernel's rounding error. They catch a wrong formula, mask or
layout; `python -m flash_attn_func check` measures accuracy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..protocol import Declined
from ..tolerances import TOLERANCES, errors_of, size_of


class Fault(Exception):
    """A kernel raised, or gave a wrong result."""


@contextmanager
def errors_as_faults() -> Iterator[None]:
    """Around a kernel's launch and the reading of its results, where a device reports errors."""
    try:
        yield
    except (Declined, torch.OutOfMemoryError):
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise Fault(f"it raised {type(error).__name__}: {first_line}") from None


def uses_tf32(dtype: torch.dtype) -> bool:
    if dtype is not torch.float32:
        return False
    from ..triton.target import fp32_precision  # back ends are imported on first use

    return fp32_precision() == "tf32"


def require_close(
    name: str,
    actual: Tensor,
    expected: Tensor,
    dtype: torch.dtype,
    size: float | None = None,
    slack: float = 0.0,
) -> None:
    """`dtype` is that of the kernel's inputs. Errors count as a share of `size`, by default the
    largest expected value, and `slack` more is allowed."""
    if actual.shape != expected.shape:
        raise Fault(f"{name} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    tolerance = TOLERANCES["tf32" if uses_tf32(dtype) else dtype]
    limit = tolerance.allowed(size_of(expected) if size is None else size) + slack
    # A score_mod may give NaN, or scores so large that float32 cannot hold their lse any closer.
    agrees = torch.isclose(actual.double(), expected, rtol=1e-6, atol=0.0, equal_nan=True)
    errors = errors_of(actual, expected).masked_fill(agrees, 0.0)
    wrong = int((errors > limit).sum())
    if wrong:
        place = torch.unravel_index(errors.argmax(), errors.shape)
        found, right = _told_apart(float(actual[place]), float(expected[place]))
        raise Fault(
            f"{name}{list(map(int, place))} is {found} where the tiled engine has {right}, and "
            f"{wrong} of {errors.numel()} values are off by more than {limit:.2g}"
        )


def _told_apart(first: float, second: float) -> tuple[str, str]:
    """With enough digits to show two of their difference."""
    ratio = max(abs(first), abs(second)) / abs(first - second)
    digits = max(3, 2 + math.ceil(math.log10(ratio))) if math.isfinite(ratio) else 3
    return f"{first:.{digits}g}", f"{second:.{digits}g}"
