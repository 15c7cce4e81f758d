"""How a dense problem is cut into calls of the fused CPU kernel.

The kernel's own causal mode works in blocks of 512 keys, and a mask saves it nothing. Smaller calls
on the live part of the scores are faster whenever they skip enough.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ..._problem import Problem, compact
from ..visibility import EVERYTHING, Tile, Visibility, band, cut

_BIAS_ELEMENTS = 2**22
_WORTH_CUTTING = 2**16  # elements of q
_CALL_ELEMENTS = 2**20  # of q; larger temporaries go back to the system, and fault in again


class Call(NamedTuple):
    tile: Tile
    bias: Tensor | None
    is_causal: bool = False  # aligned to the tile's top left corner


def is_banded(problem: Problem) -> bool:
    """Whether only the distance between a query and a key decides their bias."""
    layout = problem.layout
    return problem.mask is layout.q_segments is layout.q_offsets is None


def one_call_is_causal(problem: Problem) -> bool | None:
    """The kernel's `is_causal` for the whole problem, or None if that cannot express it."""
    if not is_banded(problem) or problem.slopes is not None:
        return None
    offset, length_q, length_k = problem.offset, problem.q.shape[1], problem.k.shape[1]
    first, last = band(problem, offset, offset)
    if first + length_q > 1:
        return None
    if last >= length_k - 1:
        return False
    # With more keys than queries the kernel would read keys that no row sees.
    return True if last == 0 and length_k <= length_q else None


def cutting_causal_pays(problem: Problem) -> bool:
    length = problem.k.shape[1]
    if problem.q.numel() < _WORTH_CUTTING:
        return False
    return length > 192 if problem.cotangents else 256 < length <= 1024


def banded_calls(problem: Problem) -> Iterator[Call]:
    """Blocks of queries going forward, and of keys going backward, so that most results are
    written once. The bias depends on key - row alone, so every call's is a slice of one tensor."""
    length_q, length_k = problem.q.shape[1], problem.k.shape[1]
    first, last = band(problem, problem.offset, problem.offset)
    by_keys = bool(problem.cotangents)
    if by_keys:  # key j is seen by the rows j - last .. j - first
        length, other, low, high = length_k, length_q, -last, -first
    else:
        length, other, low, high = length_q, length_k, first, last
    reach = min(other, high - low + 1)
    step = 64 if reach <= 384 else 128 if reach <= 1024 else 256 if by_keys else 192
    start, stop = max(0, -high), min(length, other - low)
    blocks = [
        (slice(at, end), slice(max(0, at + low), min(other, end + high)))
        for at in range(start, stop, step)
        for end in [min(at + step, stop)]
    ]
    template = None
    batch_step = max(1, _CALL_ELEMENTS // problem.q[0].numel())
    for row, (block, span) in product(range(0, len(problem.q), batch_step), blocks):
        rows, keys = (span, block) if by_keys else (block, span)
        tile = Tile(slice(row, row + batch_step), EVERYTHING, rows, keys)
        if problem.slopes is None and keys.start >= rows.stop - 1 + first:
            on_diagonal = keys.start == rows.start + last
            if on_diagonal or keys.stop - 1 <= rows.start + last:
                yield Call(tile, None, on_diagonal)
                continue
        if template is None:
            lowest = min(s.start - b.start for b, s in blocks)
            across = range(lowest, max(s.stop - b.start for b, s in blocks))
            along = range(min(step, stop - start))
            template = _band_bias(problem, *((across, along) if by_keys else (along, across)))
        shift = block.start + lowest
        parts = slice(block.stop - block.start), slice(span.start - shift, span.stop - shift)
        yield Call(tile, cut(template, tile.batch)[(..., *(parts[::-1] if by_keys else parts))])


def _band_bias(problem: Problem, rows: range, keys: range) -> Tensor:
    first, last = band(problem, problem.offset, problem.offset)
    corner, dtype = keys.start - rows.start, problem.q.dtype
    hidden = torch.full((len(rows), len(keys)), -torch.inf, dtype=dtype, device="cpu")
    bias = hidden.triu(last + 1 - corner).add_(hidden.tril_(first - 1 - corner))
    if problem.slopes is None:
        return bias[None, None]
    row, key = (torch.arange(size, dtype=dtype, device="cpu") for size in bias.shape)
    distance = (key + (corner - problem.offset) - row[:, None]).abs_()
    return torch.addcmul(bias, compact(problem.slopes)[:, 0, :, None, None], distance, value=-1)


def masked_block_rows(problem: Problem) -> int:
    """Few rows where that skips more hidden keys, and always few enough to bound the bias."""
    (_, length_q, heads, _), length_k = problem.q.shape, problem.k.shape[1]
    first, last = band(problem, problem.offset, problem.offset)
    has_edge = first + length_q > 1 or last < length_k - 1 or problem.layout.q_offsets is not None
    _, mask_heads, mask_rows, _ = (1,) * 4 if problem.mask is None else compact(problem.mask).shape
    if not has_edge and mask_rows == 1 and problem.slopes is problem.layout.q_segments is None:
        return length_q
    width = max(1, min(length_k, last - first + 1))
    planes = mask_heads if problem.slopes is None else heads
    return min(
        max(32, _BIAS_ELEMENTS // (planes * width)), 64 if has_edge and width <= 512 else 256
    )


def masked_calls(visibility: Visibility) -> Iterator[Call]:
    batch, _, heads, _ = visibility.problem.q.shape
    step = max(1, 4 * _BIAS_ELEMENTS // (heads * visibility.largest_block))
    for start in range(0, batch, step):
        for tile in visibility.tiles(slice(start, start + step), EVERYTHING):
            yield Call(tile, visibility.bias(tile))
