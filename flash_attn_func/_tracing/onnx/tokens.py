"""Says which sequence each query and key belongs to, so that packed input is one dense problem."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._problem import Problem, present
from ..._torch_internals.onnx_export import count_reached, lengths_of
from .checks import unless


class Tokens(NamedTuple):
    """Each tensor broadcasts to the scores, (batch, heads, queries, keys)."""

    queries: Tensor  # their positions in their sequences
    keys: Tensor
    offset: Tensor | int  # the position among the keys of a sequence's first query
    together: Tensor | None  # whether a pair is in one sequence or segment
    sequences: Tensor | None  # (queries,), if packed


def tokens_of(problem: Problem) -> Tokens:
    return _packed(problem) if problem.packed else _dense(problem)


def of_each_query(values: Tensor, sequences: Tensor | None) -> Tensor:
    """From (batch, sequences, heads or 1) to a shape that broadcasts to the scores."""
    chosen = values if sequences is None else values.index_select(1, sequences)
    return chosen.transpose(1, 2).unsqueeze(3)


def unpaged(problem: Problem, pool: Tensor) -> Tensor:
    """Every page of every sequence in one batch row, whether in use or not."""
    table = problem.layout.block_table
    if table is None:
        return pool
    blocks = table.reshape(-1).long()
    blocks = blocks * ((blocks >= 0) & (blocks < pool.shape[0])).long()
    return pool.index_select(0, blocks).flatten(0, 1).unsqueeze(0)


def _dense(problem: Problem) -> Tokens:
    layout = problem.layout
    (queries, length_q), (keys, length_k) = _counted(problem.q), _counted(problem.k)
    together = None
    if layout.q_segments is not None:
        ids = layout.q_segments[:, None, :, None]
        together = (ids == present(layout.kv_segments)[:, None, None, :]) & (ids >= 0)
    offset = _given_offset(problem, None)
    offset = length_k - length_q if offset is None else offset
    return Tokens(queries[:, None], keys, offset, together, None)


def _counted(tensor: Tensor) -> tuple[Tensor, int]:
    """The indices of its tokens, and their number."""
    return torch.arange(tensor.shape[1], device=tensor.device), tensor.shape[1]


def _packed(problem: Problem) -> Tokens:
    layout = problem.layout
    cu_q, cu_k = present(layout.cu_seqlens_q)[0].long(), present(layout.cu_seqlens_k)[0].long()
    lengths_q, lengths_k = lengths_of(cu_q), lengths_of(cu_k)
    sequences, queries, has_sequence = _places(cu_q, problem.q)
    if layout.block_table is None:
        key_sequences, keys, in_use = _places(cu_k, problem.k)
    else:
        key_sequences, keys, in_use = _paged_places(layout.block_table[0], lengths_k, problem.k)
    together = (sequences[:, None] == key_sequences) & has_sequence[:, None] & in_use
    offset = _given_offset(problem, sequences)
    if offset is None:
        offset = (lengths_k - lengths_q).index_select(0, sequences)[:, None]
    return Tokens(queries[:, None], keys, offset, together, sequences)


def _given_offset(problem: Problem, sequences: Tensor | None) -> Tensor | int | None:
    offsets = problem.layout.q_offsets
    if offsets is None:
        return problem.options.q_offset
    return of_each_query(offsets.unsqueeze(2), sequences)


def _places(offsets: Tensor, tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence, its position there, and whether it has a sequence at all."""
    tokens, count = _counted(tensor)
    is_bad = (lengths_of(offsets) < 0) | (offsets[:1] != 0) | (offsets[-1:] > count)
    tokens = unless(is_bad, tokens)
    sequences = count_reached(offsets[1:-1], tokens)
    return sequences, tokens - offsets.index_select(0, sequences), tokens < offsets[-1:]


def _paged_places(table: Tensor, lengths: Tensor, pool: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`_places` of the keys that `unpaged` gives."""
    (count, pages), (blocks, page_size) = table.shape, pool.shape[:2]
    capacity = pages * page_size
    slots = torch.arange(capacity, device=table.device)
    sequences = torch.arange(count, device=table.device)[:, None]
    has_keys = torch.arange(pages, device=table.device) * page_size < lengths[:, None]
    is_missing = has_keys & ((table.long() < 0) | (table.long() >= blocks))
    lengths = unless(is_missing | ((lengths < 0) | (lengths > capacity))[:, None], lengths)
    return (
        sequences.expand(count, capacity).reshape(-1),
        slots.expand(count, capacity).reshape(-1),
        (slots < lengths[:, None]).reshape(-1),
    )
