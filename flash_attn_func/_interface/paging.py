"""Paged keys and values, gathered into the packed layout by differentiable tensor ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops.value_checks import checked_indices
from .tensors import as_integers
from .tracing import is_readable


def gather_pages(
    k: Tensor, v: Tensor, block_table: Any, cu_seqlens: Tensor, max_seqlen: int
) -> tuple[Tensor, Tensor]:
    """The result may be longer than the sequences' total; its last tokens then belong to none."""
    table = as_integers("block_table", block_table, k.device)
    sequences, (blocks, page_size) = cu_seqlens.shape[0] - 1, k.shape[:2]
    if table.dim() != 2 or table.shape[0] != sequences:
        raise ValueError(
            f"block_table must have shape ({sequences}, pages), got {tuple(table.shape)}"
        )
    capacity = table.shape[1] * page_size
    ends = cu_seqlens[1:].long()
    lengths = checked_indices(
        ends - cu_seqlens[:-1], capacity + 1, "each length in cu_seqlens_k, given block_table,"
    )
    lengths = checked_indices(
        lengths, max_seqlen + 1, "each length in cu_seqlens_k, given max_seqlen_k,"
    )

    # The pool's size is no bound on the total, since sequences may share pages.
    if lengths.is_cpu and is_readable(lengths):
        total = int(lengths.sum())
    elif isinstance(capacity, Tensor):  # as sizes are under torch.jit.trace
        total = sequences * capacity.clamp(max=max_seqlen)
    else:
        total = sequences * torch.sym_min(max_seqlen, capacity)
    tokens = torch.arange(total, device=k.device)
    tokens = tokens + ends.new_zeros(1)  # mapped under vmap whenever the offsets are
    sequence = torch.searchsorted(ends, tokens, right=True)
    used = sequence < sequences
    sequence = sequence * used
    position = (tokens - (ends - lengths)[sequence]).clamp(min=0) * used
    block = checked_indices(table[sequence, position // page_size] * used, blocks, "block_table")
    slot = position % page_size
    return k[block, slot], v[block, slot]
