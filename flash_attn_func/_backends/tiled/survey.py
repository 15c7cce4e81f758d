"""Finds the rows, keys and blocks of keys that a mask, segments or offsets leave live.

Work and memory follow each block's own span of keys, never the whole length.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

KEY_BLOCK = 32  # keys that tensors hide are skipped in blocks of this size


class Block(NamedTuple):
    rows: slice
    keys: slice  # spans every key that these rows may see

    @property
    def key_blocks(self) -> range:
        return range(self.keys.start // KEY_BLOCK, -(-self.keys.stop // KEY_BLOCK))


class Survey(NamedTuple):
    attends: Tensor  # (B or 1, H or 1, Sq)
    seen: Tensor  # (B or 1, H or 1, Sk)
    live: Tensor  # (B or 1, flags): one flag for each of a block's `key_blocks`
    first_flags: list[int]  # where each block's flags start


def narrowed_to_segments(blocks: list[Block], q_ids: Tensor, kv_ids: Tensor) -> list[Block]:
    """Cut each span to the first and last key that shares an id with its rows.

    The blocks must be consecutive, and of one height but for the last.
    """
    length_k, rows = kv_ids.shape[1], slice(blocks[0].rows.start, blocks[-1].rows.stop)
    ids, places = kv_ids.contiguous().sort(stable=True)
    q_ids = q_ids[:, rows].contiguous()
    low, high = torch.searchsorted(ids, q_ids), torch.searchsorted(ids, q_ids, right=True)
    alone = (low == high) | (q_ids < 0)
    starts = places.gather(1, low.clamp_(max=length_k - 1)).masked_fill_(alone, length_k)
    stops = places.gather(1, high.sub_(1).clamp_(min=0)).add_(1).masked_fill_(alone, 0)

    height = blocks[0].rows.stop - rows.start
    padding = 0, -q_ids.shape[1] % height
    starts = F.pad(starts.amin(0), padding, value=length_k).view(-1, height).amin(1)
    stops = F.pad(stops.amax(0), padding).view(-1, height).amax(1)
    narrowed = [
        Block(block.rows, slice(max(block.keys.start, start), min(block.keys.stop, stop)))
        for block, (start, stop) in zip(
            blocks, torch.stack([starts, stops], 1).tolist(), strict=True
        )
    ]
    return [block for block in narrowed if block.keys.start < block.keys.stop]


def survey_key_mask(
    visible: Tensor, blocks: list[Block], length_q: int, band: tuple[int, int]
) -> Survey:
    """For a mask (B or 1, H or 1, Sk) that all rows share, a running count answers for each."""
    (first, last), length_k = band, visible.shape[2]
    counts = F.pad(visible.cumsum(2, dtype=torch.int32), (1, 0))
    rows = torch.arange(length_q, device=visible.device)
    starts = (rows + max(first, -length_q)).clamp_(0, length_k)
    stops = (rows + min(last + 1, length_k)).clamp_(0, length_k)
    attends = counts.index_select(2, stops) > counts.index_select(2, starts)
    seen = visible.clone()
    seen[..., : blocks[0].keys.start] = seen[..., blocks[-1].keys.stop :] = False
    live = _any_in_key_block(seen.any(1), 0)
    return Survey(attends, seen, live, [block.key_blocks.start for block in blocks])


def survey_blocks(
    bias_of: Callable[[slice, Block], Tensor],
    blocks: list[Block],
    shape: tuple[int, int, int, int],
    batch_step: int,
    device: torch.device,
) -> Survey:
    """Read the bias of every block, which broadcasts to a part of `shape`, (B, H, Sq, Sk)."""
    batch, heads, length_q, length_k = shape
    *first_flags, flags = accumulate((len(block.key_blocks) for block in blocks), initial=0)
    # Allocated ahead: small tensors kept between the large biases would fragment the heap.
    attends = torch.zeros((batch, heads, length_q), dtype=torch.bool, device=device)
    seen, live = attends.new_zeros((batch, heads, length_k)), attends.new_zeros((batch, flags))
    for start in range(0, batch, batch_step):
        part = slice(start, start + batch_step)
        for block, flag in zip(blocks, first_flags, strict=True):
            bias = bias_of(part, block)
            attends[part, :, block.rows] = bias.amax(3) != -torch.inf
            seen_here = bias.amax(2) != -torch.inf
            seen[part, :, block.keys].logical_or_(seen_here)
            keys = seen_here.any(1).expand(-1, block.keys.stop - block.keys.start)
            found = _any_in_key_block(keys, block.keys.start)
            live[part, flag : flag + found.shape[1]] = found
    return Survey(attends, seen, live, first_flags)


def _any_in_key_block(keys: Tensor, start: int) -> Tensor:
    """Reduce (batch, keys), whose first column is key `start`, over each block of keys."""
    padding = start % KEY_BLOCK, -(start + keys.shape[1]) % KEY_BLOCK
    return F.pad(keys, padding).unflatten(1, (-1, KEY_BLOCK)).any(2)
