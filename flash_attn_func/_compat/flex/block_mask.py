"""torch's BlockMask as a mask function, from which the kernels find the live tiles again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._mods.callables import MaskMod
from ..._torch_internals.sizes import is_known

_NO_BLOCKS = 1 << 30  # the block size of torch's mask that hides nothing, and fits any length


def as_mask_mod(block_mask: Any, query: Tensor, key: Tensor) -> MaskMod:
    if not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    (height, width), own = block_mask.BLOCK_SIZE, block_mask.mask_mod
    lengths = query.shape[2], key.shape[2]
    if height != _NO_BLOCKS and tuple(block_mask.seq_lengths) != lengths:
        raise ValueError(
            f"block_mask must be made for the lengths {lengths}, got {block_mask.seq_lengths}"
        )
    columns = (lengths[1] + width - 1) // width
    partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
    full = None
    if block_mask.full_kv_num_blocks is not None:
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)
    for axis, name in enumerate(("batch", "heads")):
        if partial.shape[axis] != 1 and is_known(partial.shape[axis] < query.shape[axis]):
            raise ValueError(
                f"block_mask must have 1 or {query.shape[axis]} for its {name}, "
                f"got {partial.shape[axis]}"
            )

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        row, head = (0 if partial.shape[0] == 1 else b), (0 if partial.shape[1] == 1 else h)
        block = row, head, q_idx // height, kv_idx // width
        # Read first, since the function may change its arguments in place.
        is_partial, is_full = partial[block], False if full is None else full[block]
        return is_full | (is_partial & own(b, h, q_idx, kv_idx))

    return mask_mod


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """(batch, heads, block rows, columns): whether a block is among the first `counts` indices."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
    is_listed = is_listed & (indices >= 0)  # PagedAttention lists -1 for a page that is not there
    places = torch.where(is_listed, indices, columns).long().clamp(max=columns)
    blank = is_listed.new_zeros((*indices.shape[:-1], columns + 1))
    listed = blank.scatter(-1, places, is_listed)[..., :columns]
    return listed[(None,) * (4 - listed.dim())]
