"""Which pairs of a query and a key a dense problem shows, and what it adds to their scores.

`ahead` is each pair's key less its query's position among the keys.
"""

from __future__ import annotations

from functools import reduce

import torch
from torch import Tensor

from .._problem import UNBOUNDED, Options, Problem

EVERYTHING = slice(None)


def cut(tensor: Tensor, *parts: slice | Tensor) -> Tensor:
    """Index the leading axes, leaving those of size 1 to broadcast."""
    sizes = tensor.shape[: len(parts)]
    return tensor[tuple(EVERYTHING if n == 1 else p for n, p in zip(sizes, parts, strict=True))]


def band(problem: Problem, lowest: int, highest: int) -> tuple[int, int]:
    """(first, last): with offsets in this range, row i can see only keys i + first .. i + last."""
    left, right = problem.options.window_left, problem.options.window_right
    first = -problem.q.shape[1] if left == UNBOUNDED else lowest - left
    return first, problem.k.shape[1] if right == UNBOUNDED else highest + right


def in_window(ahead: Tensor, options: Options) -> Tensor | None:
    """None without a window."""
    left, right = options.window_left, options.window_right
    return all_of(
        None if left == UNBOUNDED else ahead >= -left,
        None if right == UNBOUNDED else ahead <= right,
    )


def all_of(*conditions: Tensor | None) -> Tensor | None:
    """None is a condition that holds everywhere."""
    given = [condition for condition in conditions if condition is not None]
    return reduce(torch.logical_and, given) if given else None


def biased_scores(
    scores: Tensor,
    ahead: Tensor,
    options: Options,
    slopes: Tensor | None,
    mask: Tensor | None,
    visible: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The scores with ALiBi, the mask and -inf at each hidden pair; and the pairs not hidden.

    `visible` is false where something else hides a pair. The tensors broadcast together. Any
    transform or tracer can follow this, whereas the tiled engine adds the same terms in place.
    """
    if slopes is not None:
        scores = scores - slopes * ahead.abs().to(scores.dtype)
    if mask is not None and mask.dtype is not torch.bool:
        bias = mask.to(scores.dtype)
        scores, mask = scores + bias, bias != -torch.inf
    visible = all_of(visible, mask, in_window(ahead, options))
    return scores if visible is None else scores.masked_fill(~visible, -torch.inf), visible
