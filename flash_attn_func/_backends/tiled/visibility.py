"""Which tiles of a dense problem's scores are live, and the additive bias of each."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress

import torch
from torch import Tensor

from ..._problem import UNBOUNDED, Problem, compact, present
from ..pairs import EVERYTHING, band, cut, in_window
from .survey import KEY_BLOCK, Block, Survey, narrowed_to_segments, survey_blocks, survey_key_mask
from .tiles import ProgramOnTiles, Tile

_CPU_SURVEY, _ACCELERATOR_SURVEY = 2**21, 2**25  # elements of bias that are read at once
_WORTH_GATHERING = 0.75  # the live share of a key range below which its holes are cut out


class Visibility:
    """Plans blocks of `block_rows` queries. It reads tensors on the host only to plan."""

    def __init__(self, problem: Problem, block_rows: int, dtype: torch.dtype) -> None:
        self.problem, self.block_rows, self.dtype = problem, block_rows, dtype
        self.device = problem.q.device
        self.mask = None if problem.mask is None else compact(problem.mask)
        if self.mask is not None and self.mask.dtype is torch.bool and self.mask.shape[2] == 1:
            self.mask = self.mask.to(dtype).log_()  # small, so convert it once for all tiles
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
            Block(slice(row, end), slice(max(0, row + self.first), min(length_k, end + self.last)))
            for row in range(start, stop, block_rows)
            for end in [min(row + block_rows, stop)]
        ]
        q_ids, kv_ids = problem.layout.q_segments, problem.layout.kv_segments
        if q_ids is not None and len(self.blocks) > 1:
            self.blocks = narrowed_to_segments(self.blocks, q_ids, present(kv_ids))
        self.largest_block = max(  # in scores for one head
            ((rows.stop - rows.start) * (keys.stop - keys.start) for rows, keys in self.blocks),
            default=1,
        )
        self._memory: dict[str, Tensor] = {}
        self._last_band: tuple[tuple[int, int, int], Tensor] | None = None
        self.no_key: Tensor | None = None  # (B or 1, H or 1, Sq)
        self.unseen: Tensor | None = None  # (B or 1, H or 1, Sk)
        self._live: Tensor | None = None  # Survey.live on the host, unless all are
        self.program = None if problem.options.program is None else ProgramOnTiles(problem)
        self._has_mask_mod = self.program is not None and self.program.stage.visible is not None
        hiding = self.mask, q_ids, self.offsets
        if self.blocks and (self._has_mask_mod or any(tensor is not None for tensor in hiding)):
            attends, seen, live, self._first_flags = self._survey()
            summary = torch.stack([attends.all(), seen.all(), live.all()])
            all_attend, all_seen, all_live = summary.tolist()
            self.no_key = None if all_attend else ~attends
            self.unseen = None if all_seen else ~seen
            self._live = None if all_live else live.cpu()

    def tiles(self, batch: slice, heads: slice) -> Iterator[Tile]:
        if self._live is None:
            yield from (Tile(batch, heads, *block) for block in self.blocks)
            return
        live = cut(self._live, batch).any(0).tolist()
        for block, flag in zip(self.blocks, self._first_flags, strict=True):
            keys = self._live_keys(block, live[flag : flag + len(block.key_blocks)])
            if keys is not None:
                yield Tile(batch, heads, block.rows, keys)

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
        )

    def add_bias(self, scores: Tensor, tile: Tile) -> None:
        """Add ALiBi, the mask, and -inf for each hidden pair to (batch, heads, rows, keys)."""
        if self._slopes is not None:
            slopes = cut(self._slopes, tile.batch, tile.heads)
            scores.addcmul_(slopes, self.distance(tile), value=-1)
        self._add_masks(scores, tile, self._mask_on(tile))

    def _mask_on(self, tile: Tile) -> Tensor | None:
        """attn_mask and mask_mod together."""
        mask = None if self.mask is None else self.tile_of_mask(self.mask, tile)
        if self.program is None or not self._has_mask_mod:
            return mask
        visible = self.program.visible(tile)
        if mask is None:
            return visible
        return mask & visible if mask.dtype is torch.bool else mask.where(visible, -torch.inf)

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

    def _scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory that tiles reuse. Large temporaries among small ones would fragment the heap."""
        size, memory = math.prod(shape), self._memory.get(name)
        if memory is None or len(memory) < size:  # doubling, as causal tiles widen one by one
            room = size if memory is None else max(size, 2 * len(memory))
            memory = self._memory[name] = torch.empty(room, dtype=dtype, device=self.device)
        return memory[:size].view(shape)

    @cached_property
    def _segment_ids(self) -> tuple[Tensor, Tensor]:
        """Padding gets another id on each side, so that equality alone decides."""
        q_ids, kv_ids = map(
            present, (self.problem.layout.q_segments, self.problem.layout.kv_segments)
        )
        return q_ids.clamp(min=-1), kv_ids.masked_fill(kv_ids < 0, -2)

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

    def _add_masks(self, scores: Tensor, tile: Tile, mask: Tensor | None) -> None:
        if mask is not None and mask.dtype is not torch.bool:
            scores.add_(mask)
        elif mask is not None:
            self._hide(scores, mask)
        if self.problem.layout.q_segments is not None:
            q_ids, kv_ids = self._segment_ids
            q_ids = q_ids[tile.batch, None, tile.rows, None]
            kv_ids = kv_ids[tile.batch, None, None, tile.keys]
            same = self._scratch("same", (*q_ids.shape[:3], tile.width), torch.bool)
            self._hide(scores, torch.eq(q_ids, kv_ids, out=same))
        if self._crosses_band(tile):
            self._hide_outside_band(scores, tile)

    def _hide(self, scores: Tensor, visible: Tensor) -> None:
        # 1 - 1 / x is 0 or -inf. On the CPU this is several times faster than masked_fill_.
        factors = self._scratch("visible", visible.shape, self.dtype).copy_(
            visible.view(torch.uint8)
        )
        scores.sub_(factors.reciprocal_().sub_(1))

    def _hide_outside_band(self, scores: Tensor, tile: Tile) -> None:
        rows, keys = tile.rows, tile.keys
        if self.offsets is not None or isinstance(keys, Tensor):
            self._hide(scores, present(in_window(self._ahead(tile), self.problem.options)))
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

    def _survey(self) -> Survey:
        (batch, length_q), length_k = self.problem.q.shape[:2], self.problem.k.shape[1]
        mask = self.mask
        per_row = self.problem.layout.q_segments is not None or self.offsets is not None
        if mask is not None and mask.shape[2] == 1 and not (per_row or self._has_mask_mod):
            keys = mask[self.mask_rows(mask, EVERYTHING), :, 0].to(self.dtype)
            visible = (keys != -torch.inf).expand(-1, -1, length_k)
            return survey_key_mask(visible, self.blocks, length_q, (self.first, self.last))

        mask_batch, heads = (1, 1) if mask is None else mask.shape[:2]
        if self.program is not None and self._has_mask_mod:
            one_pair = Tile(EVERYTHING, EVERYTHING, slice(0, 1), slice(0, 1))
            by_row, by_head = self.program.visible(one_pair).shape[:2]
            mask_batch, heads = max(mask_batch, by_row), max(heads, by_head)
        batch = batch if per_row or mask_batch != 1 else 1
        budget = _CPU_SURVEY if self.problem.q.is_cpu else _ACCELERATOR_SURVEY
        step = max(1, budget // (heads * self.largest_block))
        shape = batch, heads, length_q, length_k
        return survey_blocks(self._masks_alone, self.blocks, shape, step, self.device)

    def _masks_alone(self, batch: slice, block: Block) -> Tensor:
        """The bias without ALiBi, of size 1 where it is constant. The next call overwrites it."""
        tile, q_ids = Tile(batch, EVERYTHING, *block), self.problem.layout.q_segments
        mask, rows = self._mask_on(tile), tile.rows.stop - tile.rows.start
        shapes: list[tuple[int, ...]] = []
        if self._crosses_band(tile):
            shapes.append((1 if self.offsets is None else len(self.offsets[batch]), 1, rows, 1))
        if q_ids is not None:
            shapes.append((len(q_ids[batch]), 1, rows, 1))
        if mask is not None and mask.dtype is self.dtype:
            if not shapes:
                return mask
            if q_ids is self.offsets is None:
                return self._band_bias(tile, block.keys.start - block.rows.start) + mask
        shapes.append((1, 1, 1, 1) if mask is None else mask.shape)
        shape = [max(sizes) for sizes in zip(*shapes, (1, 1, 1, tile.width), strict=True)]
        bias = self._scratch("bias", shape, self.dtype).zero_()
        self._add_masks(bias, tile, mask)
        return bias

    def _band_bias(self, tile: Tile, corner: int) -> Tensor:
        """The last one is kept: along a window, tile after tile has the same."""
        geometry = corner, tile.rows.stop - tile.rows.start, tile.width
        if self._last_band is None or self._last_band[0] != geometry:
            bias = torch.zeros(geometry[1:], dtype=self.dtype, device=self.device)
            self._hide_outside_band(bias, tile)
            self._last_band = geometry, bias
        return self._last_band[1]

    def _live_keys(self, block: Block, live: list[bool]) -> slice | Tensor | None:
        span, blocks = block.keys, list(compress(block.key_blocks, live))
        if not blocks:
            return None
        start = max(span.start, blocks[0] * KEY_BLOCK)
        stop = min(span.stop, (blocks[-1] + 1) * KEY_BLOCK)
        if len(blocks) > _WORTH_GATHERING * (blocks[-1] + 1 - blocks[0]):
            return slice(start, stop)
        keys = (torch.tensor(blocks)[:, None] * KEY_BLOCK + torch.arange(KEY_BLOCK)).flatten()
        return keys[(keys >= start) & (keys < stop)].to(self.device, non_blocking=True)
