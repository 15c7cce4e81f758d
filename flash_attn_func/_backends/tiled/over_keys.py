"""The steps that sum over a row's keys.

On the CPU torch's softmax and some of its matrix products keep one running sum along a row, which
drops the small weights beside a dominant one. `sum` adds in a tree, so long rows use that.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._torch_internals import softmax_backward

_LONGEST_RUNNING_SUM = 4096
_KEYS_PER_PRODUCT = 256


def _is_long(rows: Tensor) -> bool:
    return rows.is_cpu and rows.shape[-1] > _LONGEST_RUNNING_SUM


def row_softmax(scores: Tensor, in_place: bool = False) -> Tensor:
    p = torch.softmax(scores, -1, out=scores) if in_place else scores.softmax(-1)
    return p.div_(p.sum(-1, keepdim=True)) if _is_long(p) else p


def pull_back_in_place(d_weights: Tensor, p: Tensor) -> Tensor:
    """P (dP - r(P dP))."""
    if not _is_long(p):
        return softmax_backward(d_weights, p, out=d_weights)
    weighted = d_weights.mul_(p)
    return weighted.addcmul_(p, weighted.sum(-1, keepdim=True), value=-1)


def weighted_sum(pairs: Tensor, keys: Tensor) -> Tensor:
    """(n, rows, keys) times (n, keys, dim)."""
    if not _is_long(pairs):
        return torch.bmm(pairs, keys)
    whole = pairs.shape[2] - pairs.shape[2] % _KEYS_PER_PRODUCT
    totals = torch.bmm(pairs[..., whole:], keys[:, whole:])
    parts = -1, _KEYS_PER_PRODUCT
    left, right = pairs[..., :whole].unflatten(2, parts), keys[:, :whole].unflatten(1, parts)
    for total, a, b in zip(totals, left.transpose(1, 2), right, strict=True):  # none is copied
        total += torch.bmm(a, b).sum(0)
    return totals


def weighted_sums(*terms: tuple[Tensor | None, Tensor | None]) -> Tensor | None:
    """The total over the terms with no zero in them, or None if there are none."""
    total = None
    for pairs, keys in terms:
        if pairs is None or keys is None:
            continue
        if total is None:
            total = weighted_sum(pairs, keys)
        elif _is_long(pairs):
            total += weighted_sum(pairs, keys)
        else:
            total.baddbmm_(pairs, keys)
    return total
