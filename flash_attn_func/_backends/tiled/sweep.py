"""Cuts a dense problem into tiles and runs a pass over them.

A tile is a block of query rows with all of their live keys, for a few heads. Each softmax is then
whole within a tile, so no pass relies on a saved lse or needs running maxima.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from ..._problem import Problem, Results, accumulation_dtype
from ..pairs import band
from . import higher, kernels
from .visibility import Visibility
from .workspace import Workspace

_KERNELS: dict[str, Callable[[Workspace], None]] = {
    "forward": kernels.forward,
    "backward": kernels.backward,
    "tangent": kernels.tangent,
    "curvature": kernels.curvature,
    "higher": higher.any_order,
}
# Scores in one tile. A CPU wants them in cache; an accelerator wants few launches.
_CPU_TILE, _ACCELERATOR_TILE = 2**19, 2**25
_MOST_PER_HEAD = 2**21


def _tile_size(problem: Problem) -> int:
    if problem.q.is_cpu:
        return _CPU_TILE
    # A program holds many values for each score, and its integers are wide.
    return _ACCELERATOR_TILE if problem.options.program is None else _ACCELERATOR_TILE // 8


def _block_rows(problem: Problem) -> int:
    group = problem.q.shape[2] // problem.k.shape[2]
    first, last = band(problem, problem.offset, problem.offset)
    width = max(1, min(problem.k.shape[1], last - first + 1))
    if not problem.q.is_cpu:
        return max(16, min(1024, _tile_size(problem) // (group * width)))
    banded = last < problem.k.shape[1] - 1 or first + problem.q.shape[1] > 1
    preferred = 64 if banded and width <= 384 else 128
    return max(16, min(max(preferred // group, 32), _MOST_PER_HEAD // (group * width)))


def _chunks(problem: Problem, scores_per_head: int) -> Iterator[tuple[slice, slice]]:
    """Slices of the batch and the kv heads."""
    batch, _, kv_heads, _ = problem.k.shape
    count = max(1, _tile_size(problem) // scores_per_head)
    if problem.q.is_cpu:  # a batched product gives each thread whole heads
        threads = torch.get_num_threads()
        count = max(1, count // threads) * threads
    rows, heads = max(1, count // kv_heads), min(count, kv_heads)
    for row in range(0, batch, rows):
        for head in range(0, kv_heads, heads):
            yield slice(row, min(row + rows, batch)), slice(head, min(head + heads, kv_heads))


def sweep(problem: Problem) -> Results:
    visibility = Visibility(problem, _block_rows(problem), accumulation_dtype(problem.q.dtype))
    if not visibility.blocks:
        return problem.blank_results()
    workspace = Workspace(visibility)
    kernel = _KERNELS[problem.kind if visibility.program is None else "higher"]
    for batch, kv_heads in _chunks(problem, workspace.scores_per_head):
        for _ in workspace.visit(batch, kv_heads):
            kernel(workspace)
    return workspace.finish()
