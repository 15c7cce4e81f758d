"""Gathers paged keys and values into packed ones, and runs a pass on those."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._problem import Problem, Results, compact, present, unchanged
from .scatter import add_rows, flat_index

Run = Callable[[Problem], Results]


def token_places(
    table: Tensor, cu_seqlens: Tensor, page_size: int, tokens: int
) -> tuple[Tensor, Tensor]:
    """The block, and the slot in it, of each packed token: (..., tokens).

    `table` is (..., N, pages) and `cu_seqlens` (..., N + 1). A token past the last sequence gets
    the place of the last one, since kernels read past a sequence's end and a pool may hold NaN.
    """
    offsets = cu_seqlens.long()
    ends = offsets[..., 1:].contiguous()
    token = torch.arange(tokens, device=table.device).minimum(offsets[..., -1:] - 1)
    used = token >= 0  # unless every sequence is empty
    sequence = torch.searchsorted(ends, token, right=True) * used
    position = (token - offsets.gather(-1, sequence)).clamp(min=0) * used
    pages = sequence * table.shape[-1] + position // page_size
    return table.flatten(-2).gather(-1, pages).long() * used, position % page_size


def most_tokens(problem: Problem) -> int:
    """A bound on the packed length that reads no value. Sequences may share pages."""
    sequences, pages = present(problem.layout.block_table).shape[-2:]
    return sequences * torch.sym_min(problem.options.max_seqlen_k, pages * problem.k.shape[-3])


def _with_packed_keys(problem: Problem, packed: Callable[[Tensor], Tensor]) -> Problem:
    gathered = problem.map_tensors(rows=unchanged, keys=packed)
    return gathered._replace(layout=problem.layout._replace(block_table=None))


def gathered_stand_in(problem: Problem) -> Problem:
    """What a back end would be given, for it to judge. Its keys hold no values."""
    tokens = most_tokens(problem)

    def packed(pool: Tensor) -> Tensor:
        return pool.new_empty(pool.shape[-2:]).expand(*problem.batch_shape, tokens, -1, -1)

    return _with_packed_keys(problem, packed)


def with_keys_from(problem: Problem, block: Tensor, slot: Tensor) -> Problem:
    """The packed problem whose keys lie at these `token_places`. It is differentiable."""
    axes = len(problem.batch_shape) - 1  # vmap's

    def packed(pool: Tensor) -> Tensor:
        if not axes:
            return pool[block, slot]
        own = pool[tuple(map(slice, compact(pool).shape[:axes]))]
        samples = map(max, pool.shape[:axes], block.shape[:axes])
        return own[_index(own.shape[:axes], block, slot)].expand(*samples, -1, -1, -1, -1)

    return _with_packed_keys(problem, packed)


def _index(samples: torch.Size, block: Tensor, slot: Tensor) -> tuple[Tensor, ...]:
    """Into a pool that has these sizes along vmap's axes."""
    along = [
        torch.arange(size, device=block.device).view(-1, *[1] * (len(samples) - axis + 1))
        for axis, size in enumerate(samples)
    ]
    return *along, block, slot


def run_gathered(problem: Problem, run_packed: Run) -> Results:
    table, offsets = present(problem.layout.block_table), present(problem.layout.cu_seqlens_k)
    axes = len(problem.batch_shape) - 1  # vmap's
    # Samples that share their table and offsets are gathered together.
    shapes = (compact(tensor).shape[:axes] for tensor in (table, offsets))
    distinct = tuple(map(slice, map(max, *shapes)))
    table, offsets = table[distinct], offsets[distinct]
    tokens = int(offsets[..., -1].max()) if offsets.is_cpu else most_tokens(problem)
    block, slot = token_places(table, offsets, problem.k.shape[-3], tokens)
    gathered = with_keys_from(problem, block, slot)
    results = run_packed(gathered) if tokens else gathered.blank_results()
    for name in problem.needs & {"k", "v"}:
        shape = getattr(problem, name).shape
        results[name] = _summed_into_pool(results[name], _index(shape[:axes], block, slot), shape)
    return results


def _summed_into_pool(gradient: Tensor, index: tuple[Tensor, ...], shape: torch.Size) -> Tensor:
    pool = gradient.new_zeros((math.prod(shape[:-2]), *shape[-2:]))
    tokens = flat_index(shape[:-2], index).expand(gradient.shape[:-2]).flatten()
    return add_rows(pool, tokens, gradient.flatten(0, -3)).view(shape)
