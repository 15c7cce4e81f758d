"""Paged keys and values: left in their pools, or copied out if a backward pass will need them."""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends.paging import token_places, with_keys_from
from .._core.value_checks import LENGTHS_IN_TABLE
from .._problem import Problem, present
from .._torch_internals.onnx_export import is_exporting_to_onnx
from .._torch_internals.tracers import is_readable
from .._tracing.indices import checked_indices
from .tensors import as_int32, as_integers


def as_block_table(value: object, sequences: int, device: torch.device) -> Tensor:
    table = as_integers("block_table", value, device, dtype=None)
    if table.dim() != 2 or table.shape[0] != sequences:
        raise ValueError(
            f"block_table must have shape ({sequences}, pages), got {tuple(table.shape)}"
        )
    return as_int32(table).unsqueeze(0)


def with_pages_copied(problem: Problem) -> Problem:
    """A pool is a cache, which its owner may overwrite before the backward pass.

    The copy is made by differentiable tensor ops. It may be longer than the sequences' total; its
    last tokens then belong to none.
    """
    if is_exporting_to_onnx():  # whose graph has no backward pass
        return problem
    table, offsets = present(problem.layout.block_table)[0], present(problem.layout.cu_seqlens_k)[0]
    (sequences, pages), (blocks, page_size) = table.shape, problem.k.shape[:2]
    capacity, longest = pages * page_size, problem.options.max_seqlen_k
    lengths = checked_indices(offsets[1:].long() - offsets[:-1], capacity + 1, LENGTHS_IN_TABLE)
    lengths = checked_indices(
        lengths, longest + 1, "each length in cu_seqlens_k, given max_seqlen_k,"
    )

    # The pool's size is no bound on the total, since sequences may share pages.
    if lengths.is_cpu and is_readable(lengths):
        tokens = int(lengths.sum())
    elif isinstance(capacity, Tensor):  # as sizes are under torch.jit.trace
        tokens = sequences * capacity.clamp(max=longest)
    else:
        tokens = sequences * torch.sym_min(longest, capacity)
    checked_offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    block, slot = token_places(table[None], checked_offsets[None], page_size, tokens)
    return with_keys_from(problem, checked_indices(block, blocks, "block_table"), slot)
