"""What a rank needs in order to run attention on some of the heads and batch rows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_SEED_STEP = 0x1E3779B97F4A7C15  # odd, with both halves far from 0


def repeats_for_cuts(group: int, *cuts: int) -> int:
    """How often to repeat each kv head, which serves `group` query heads, so that cutting the
    query heads at `cuts` leaves whole and equal groups in every piece."""
    return group // math.gcd(group, *cuts)


def repeat_heads(tensor: Tensor, repeats: int, axis: int) -> Tensor:
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, axis)


def kv_heads_for(tensor: Tensor, axis: int, heads: int, start: int, stop: int) -> Tensor:
    """From all the kv heads, those that the query heads start .. stop - 1 attend to."""
    group = heads // tensor.shape[axis]
    first, last = start // group, (stop - 1) // group
    tensor = tensor.narrow(axis, first, last - first + 1)
    if first == last:
        return tensor
    repeats = repeats_for_cuts(group, start, stop)
    served = group // repeats
    tensor = repeat_heads(tensor, repeats, axis)
    return tensor.narrow(axis, (start - first * group) // served, (stop - start) // served)


def shard_seeds(shard: int, shards: int, batch: int, device: torch.device) -> Tensor:
    """Dropout seeds for the batch rows of one shard of a call.

    The mask is a hash of the seed and the local head index, so ranks that share a generator state
    would otherwise share a mask. All ranks draw equally much, which keeps such generators in step.
    """
    first = torch.randint(2**62, (shards,), device=device)[shard]
    return first + _SEED_STEP * torch.arange(batch, device=device)
