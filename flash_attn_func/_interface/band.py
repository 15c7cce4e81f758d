"""Windows and query offsets of any size, brought into a range where kernels cannot overflow.

Query i sees the keys from i + offset - left to i + offset + right. An edge matters only within one
sequence length of 0, so a far offset can be moved if the window moves with it.
"""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

from .._problem import UNBOUNDED
from .scalars import LONGEST

Offset = TypeVar("Offset", int, Tensor)

_FAR = 2**58
_REACH = 2 * (LONGEST + 1)  # an edge farther than this from 0 hides every key or none
_INT64_MAX = 2**63 - 1


def without_idle_sides(window: tuple[int, int], largest_offset: int = 0) -> tuple[int, int]:
    """A side that reaches past every key is no bound."""
    left, right = window
    if left < LONGEST and right < LONGEST:
        return window
    idle = LONGEST + largest_offset
    return UNBOUNDED if left >= idle else left, UNBOUNDED if right >= idle else right


def within_range(offset: Offset, window: tuple[int, int]) -> tuple[Offset, tuple[int, int]]:
    """An offset and a window below 2**59 that show each query the same keys."""
    if isinstance(offset, torch.SymInt):  # comes from sizes, and a comparison would add a guard
        return offset, without_idle_sides(window, _FAR)
    if type(offset) is int and max(abs(offset), *window) < LONGEST:
        return offset, window
    largest = _INT64_MAX + 1 if isinstance(offset, Tensor) else abs(offset)
    left, right = without_idle_sides(window, largest)
    moved = _clamp(offset, -_FAR, _FAR)
    # Offsets near a far edge keep their distance from it, in the space just beyond _FAR.
    if left > _FAR - _REACH:
        start = max(left - _REACH, _FAR)
        moved = moved + (_clamp(offset, start, left + _REACH) - start)
        left = _FAR + left - start
    if right > _FAR - _REACH:
        start = max(right - _REACH, _FAR)
        moved = moved + (_clamp(offset, -right - _REACH, -start) + start)
        right = _FAR + right - start
    return moved, (left, right)


def _clamp(value: Offset, low: int, high: int) -> Offset:
    if isinstance(value, Tensor):
        return value.clamp(max(low, -_INT64_MAX - 1), min(high, _INT64_MAX))
    return max(low, min(value, high))
