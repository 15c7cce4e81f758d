"""Our dropout mask: a pure function of a batch row's seed, the head, the query and the key.

All arithmetic wraps in 32 bits. With (low, high) the halves of the seed, `mix` MurmurHash3's
finaliser, and i and j the token indices within the batch row:

    row = mix(mix(i + low) ^ mix(head + high)) | 1
    column = mix(mix(j + high) ^ low) | 1
    keep = int32(row * column) >= threshold(p)

The hashing is linear in length, and a pair costs one multiplication.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._problem import Problem, present

MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)


def threshold(dropout_p: float) -> int:
    return min(round(dropout_p * 2**32), 2**32 - 1) - 2**31


def _mix(x: Tensor) -> Tensor:
    def xor_shift(x: Tensor, bits: int) -> Tensor:
        return x ^ ((x >> bits) & (2 ** (32 - bits) - 1))  # the mask makes the shift logical

    first, second = (multiplier - 2**32 for multiplier in MULTIPLIERS)
    return xor_shift(xor_shift(xor_shift(x, 16) * first, 13) * second, 16)


def hashes(problem: Problem) -> tuple[Tensor, Tensor]:
    """The row factors (B, H, Sq, 1) and column factors (B, 1, 1, Sk), in int32."""
    seeds = present(problem.layout.seeds)[:, None, None, None]
    low, high = seeds.to(torch.int32), (seeds >> 32).to(torch.int32)
    sizes = problem.q.shape[2], problem.q.shape[1], problem.k.shape[1]
    head, i, j = (torch.arange(size, dtype=torch.int32, device=seeds.device) for size in sizes)
    i = i[:, None]
    if problem.origins is not None:
        q_start, k_start = problem.origins.to(torch.int32).T[:, :, None, None, None]
        i, j = i + q_start, j + k_start
    rows = _mix(_mix(i + low) ^ _mix(head[:, None, None] + high))
    columns = _mix(_mix(j + high) ^ low)
    return rows | 1, columns | 1
