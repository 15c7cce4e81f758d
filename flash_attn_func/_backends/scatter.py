"""A scatter-add that is bitwise repeatable."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


def flat_index(shape: Sequence[int], indices: Sequence[Tensor]) -> Tensor:
    """The place of each element that `indices` names, among leading axes of this shape."""
    flat, *rest = indices
    for size, index in zip(shape[1:], rest, strict=True):
        flat = flat * size + index
    return flat


def add_rows(total: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    """total[places[i]] += rows[i]. Each form adds in a fixed order on its kind of device."""
    if total.is_cpu:
        return total.index_add_(0, places, rows)
    return total.index_put_((places,), rows, accumulate=True)
