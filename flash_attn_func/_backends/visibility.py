"""Which tiles of a dense problem's scores are live, and the additive bias of each."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._problem import UNBOUNDED, Problem, present, unchanged

EVERYTHING = slice(None)
_KEY_BLOCK = 32  # keys that tensors hide are skipped in blocks of this size
_WORTH_GATHERING = 0.75  # the live share of a key range below which its holes are cut out


class Tile(NamedTuple):
    batch: slice
    heads: slice
    rows: slice
    keys: slice | Tensor  # indices, when there are hidden blocks between the live ones

    @property
    def width(self) -> int:
        return len(self.keys) if isinstance(self.keys, Tensor) else self.keys.stop - self.keys.start


def compact(tensor: Tensor) -> Tensor:
    """Undo `expand`."""
    return tensor[tuple(EVERYTHING if stride else slice(0, 1) for stride in tensor.stride())]


def cut(tensor: Tensor, *parts: slice | Tensor) -> Tensor:
    """Index the leading axes, leaving those of size 1 to broadcast."""
    sizes = tensor.shape[: len(parts)]
    return tensor[tuple(EVERYTHING if n == 1 else p for n, p in zip(sizes, parts, strict=True))]


def add_at(target: Tensor, axis: int, where: slice | Tensor, value: Tensor) -> None:
    if isinstance(where, Tensor):
        target.index_add_(axis, where, value)
    else:
        target[(EVERYTHING,) * axis + (where,)].add_(value)


def band(problem: Problem, lowest: int, highest: int) -> tuple[int, int]:
    """(first, last): with offsets in this range, row i can see only keys i + first .. i + last."""
    left, right = problem.options.window_left, problem.options.window_right
    first = -problem.q.shape[1] if left == UNBOUNDED else lowest - left
    return first, problem.k.shape[1] if right == UNBOUNDED else highest + right


class Visibility:
    """Plans blocks of `block_rows` queries. It reads tensors on the host once, never per tile."""

    def __init__(self, problem: Problem, block_rows: int, dtype: torch.dtype) -> None:
        self.problem, self.block_rows, self.dtype = problem, block_rows, dtype
        self.device = problem.q.device
        self.mask = None if problem.mask is None else compact(problem.mask)
        self.offsets = problem.layout.q_offsets
        lowest = highest = problem.offset
        if self.offsets is not None:
            lowest, highest = torch.stack(self.offsets.aminmax()).tolist()
            self.offsets = None if lowest == highest else self.offsets
        self.offset = lowest
        self.first, self.last = band(problem, lowest, highest)

        length_q, length_k = problem.q.shape[1], problem.k.shape[1]
        start, stop = max(0, -self.last), min(length_q, length_k - self.first)
        self.blocks = [
            (slice(row, end), slice(max(0, row + self.first), min(length_k, end + self.last)))
            for row in range(start, stop, block_rows)
            for end in [min(row + block_rows, stop)]
        ]
        self.no_key: Tensor | None = None  # (B or 1, H or 1, Sq)
        self.unseen: Tensor | None = None  # (B or 1, H or 1, Sk)
        self._live: Tensor | None = None  # on the host: (B or 1, row blocks, key blocks)
        hiding = self.mask, problem.layout.q_segments, self.offsets
        if self.blocks and any(tensor is not None for tensor in hiding):
            self._survey()

    def tiles(self, batch: slice, heads: slice) -> Iterator[Tile]:
        live = None if self._live is None else cut(self._live, batch).any(0).tolist()
        for index, (rows, span) in enumerate(self.blocks):
            keys = span if live is None else self._live_keys(span, live[index])
            if keys is not None:
                yield Tile(batch, heads, rows, keys)

    def cleaned(self) -> Problem:
        """The problem with zeros in what takes no part, since 0 * NaN would spread from there."""
        if self.no_key is None and self.unseen is None:
            return self.problem
        unseen = self.unseen
        if unseen is not None and unseen.shape[1] != 1:
            unseen = unseen.unflatten(1, (self.problem.k.shape[2], -1)).all(2)

        def zeroed(tensor: Tensor, where: Tensor | None) -> Tensor:
            if where is None:
                return tensor
            return tensor.masked_fill(where.mT[..., None] if tensor.dim() == 4 else where.mT, 0)

        return self.problem.map_tensors(
            rows=lambda t: zeroed(t, self.no_key),
            keys=lambda t: zeroed(t, unseen),
            mask=unchanged,
            slopes=unchanged,
        )

    def bias(self, tile: Tile, alibi: bool = True) -> Tensor | None:
        """What `add_bias` adds, with size 1 on the axes where it is constant. None for nothing."""
        rows = tile.rows.stop - tile.rows.start
        banded = self._crosses_band(tile)
        slopes = self._slopes if alibi else None
        shapes: list[tuple[int, ...]] = [(1, 1, rows, 1)] if banded else []
        if slopes is not None:
            shapes.append((*cut(slopes, tile.batch, tile.heads).shape[:2], rows, 1))
        if self.offsets is not None and shapes:
            shapes.append((len(self.offsets[tile.batch]), 1, 1, 1))
        if self.problem.layout.q_segments is not None:
            shapes.append((len(self.problem.layout.q_segments[tile.batch]), 1, rows, 1))
        mask = None if self.mask is None else self.tile_of_mask(self.mask, tile)
        if mask is not None and not shapes and mask.dtype is self.dtype:
            return mask
        if mask is None and not shapes:
            return None
        shapes.append((1, 1, 1, 1) if mask is None else mask.shape)
        shape = [max(sizes) for sizes in zip(*shapes, (1, 1, 1, tile.width), strict=True)]
        bias = torch.zeros(shape, dtype=self.dtype, device=self.device)
        self._add(bias, tile, mask, slopes)
        return bias

    def add_bias(self, scores: Tensor, tile: Tile) -> None:
        """Add ALiBi, the mask, and -inf for each hidden pair to (batch, heads, rows, keys)."""
        mask = None if self.mask is None else self.tile_of_mask(self.mask, tile)
        self._add(scores, tile, mask, self._slopes)

    def distance(self, tile: Tile) -> Tensor:
        """|position - key|, which ALiBi multiplies: (batch or 1, 1, rows, keys)."""
        return self._ahead(tile).abs_().to(self.dtype)

    def mask_rows(self, mask: Tensor, batch: slice) -> slice | Tensor:
        """The rows of a mask that these batch rows read."""
        size = self.problem.q.shape[0]
        if len(mask) == 1:
            return EVERYTHING
        if len(mask) == size:
            return batch
        return torch.arange(*batch.indices(size), device=self.device) // (size // len(mask))

    def tile_of_mask(self, mask: Tensor, tile: Tile) -> Tensor:
        return cut(mask, EVERYTHING, *tile[1:])[self.mask_rows(mask, tile.batch)]

    @cached_property
    def _slopes(self) -> Tensor | None:
        slopes = self.problem.slopes
        return None if slopes is None else compact(slopes)[:, 0, :, None, None]

    @cached_property
    def _triangles(self) -> tuple[Tensor, Tensor]:
        """-inf from the diagonal up, and below it."""
        side = min(self.block_rows, self.problem.q.shape[1])
        full = torch.full((side, side), -torch.inf, dtype=self.dtype, device=self.device)
        return full.triu(), full.tril(-1)

    def _crosses_band(self, tile: Tile) -> bool:
        options = self.problem.options
        if self.offsets is not None or isinstance(tile.keys, Tensor):
            return options.window_left != UNBOUNDED or options.window_right != UNBOUNDED
        return bool(
            tile.keys.stop - 1 > tile.rows.start + self.last
            or tile.keys.start < tile.rows.stop - 1 + self.first
        )

    def _ahead(self, tile: Tile) -> Tensor:
        keys = tile.keys
        if isinstance(keys, slice):
            keys = torch.arange(keys.start, keys.stop, device=self.device)
        rows = torch.arange(tile.rows.start, tile.rows.stop, device=self.device)[
            None, None, :, None
        ]
        offset = self.offset if self.offsets is None else self.offsets[tile.batch, :, None, None]
        return keys - (rows + offset)

    def _add(self, scores: Tensor, tile: Tile, mask: Tensor | None, slopes: Tensor | None) -> None:
        if slopes is not None:
            scores.addcmul_(cut(slopes, tile.batch, tile.heads), self.distance(tile), value=-1)
        if mask is not None and mask.dtype is not torch.bool:
            scores.add_(mask)
        elif mask is not None:
            self._hide(scores, mask)
        layout = self.problem.layout
        if layout.q_segments is not None:
            q_ids = layout.q_segments[tile.batch, None, tile.rows, None]
            kv_ids = present(layout.kv_segments)[tile.batch, None, None, tile.keys]
            self._hide(scores, (q_ids == kv_ids) & (q_ids >= 0))
        if self._crosses_band(tile):
            self._hide_outside_band(scores, tile)

    def _hide(self, scores: Tensor, visible: Tensor) -> None:
        # 1 - 1 / x is 0 or -inf. On the CPU this is several times faster than masked_fill_.
        scores.sub_(visible.to(self.dtype).reciprocal_().sub_(1))

    def _hide_outside_band(self, scores: Tensor, tile: Tile) -> None:
        rows, keys = tile.rows, tile.keys
        if self.offsets is not None or isinstance(keys, Tensor):
            left, right = self.problem.options.window_left, self.problem.options.window_right
            ahead = self._ahead(tile)
            inside = ahead.clamp(
                *(None if n == UNBOUNDED else s * n for s, n in ((-1, left), (1, right)))
            )
            self._hide(scores, ahead == inside)
            return
        # Only the keys within one block of an edge of the band differ from row to row.
        count = rows.stop - rows.start
        upper, lower = self._triangles
        for triangle, corner in (
            (upper, rows.start + self.last + 1),
            (lower, rows.start + self.first),
        ):
            start, stop = max(keys.start, corner), min(keys.stop, corner + count - 1)
            if start < stop:
                edge = scores[..., start - keys.start : stop - keys.start]
                edge.add_(triangle[:count, start - corner : stop - corner])

    def _survey(self) -> None:
        """Find the rows, keys and blocks that the mask, segments and offsets leave live."""
        batch, length_q = self.problem.q.shape[:2]
        length_k = self.problem.k.shape[1]
        per_row = self.problem.layout.q_segments is not None or self.offsets is not None
        mask_batch, heads = (1, 1) if self.mask is None else self.mask.shape[:2]
        shape = (batch if per_row or mask_batch != 1 else 1, heads)
        attends = torch.zeros((*shape, length_q), dtype=torch.bool, device=self.device)
        seen = attends.new_zeros((*shape, length_k))
        live = []
        for rows, keys in self.blocks:
            bias = self.bias(Tile(EVERYTHING, EVERYTHING, rows, keys), alibi=False)
            bias = torch.zeros((1, 1, 1, 1), device=self.device) if bias is None else bias
            attends[..., rows] = bias.amax(3) != -torch.inf
            seen_here = torch.zeros_like(seen)
            seen_here[..., keys] = bias.amax(2) != -torch.inf
            seen |= seen_here
            padded = F.pad(seen_here.any(1), (0, -length_k % _KEY_BLOCK))
            live.append(padded.unflatten(1, (-1, _KEY_BLOCK)).any(2))
        self._live = torch.stack(live, dim=1).cpu()
        all_attend, all_seen = torch.stack([attends.all(), seen.all()]).tolist()
        self.no_key = None if all_attend else ~attends
        self.unseen = None if all_seen else ~seen

    def _live_keys(self, span: slice, live: list[bool]) -> slice | Tensor | None:
        blocks = [block for block, is_live in enumerate(live) if is_live]
        if not blocks:
            return None
        start = max(span.start, blocks[0] * _KEY_BLOCK)
        stop = min(span.stop, (blocks[-1] + 1) * _KEY_BLOCK)
        if len(blocks) > _WORTH_GATHERING * (blocks[-1] + 1 - blocks[0]):
            return slice(start, stop)
        keys = (torch.tensor(blocks)[:, None] * _KEY_BLOCK + torch.arange(_KEY_BLOCK)).flatten()
        return keys[(keys >= start) & (keys < stop)].to(self.device, non_blocking=True)
