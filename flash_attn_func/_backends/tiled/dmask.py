"""S_dmask for our own dropout: the attention weights, negative where they were dropped."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._problem import Problem, accumulation_dtype, present
from ..pieces import each_sequence
from .higher import weights
from .visibility import Visibility
from .workspace import Workspace

_BLOCK_ROWS = 128


def dropout_mask(problem: Problem) -> Tensor:
    dmask = problem.q.new_zeros(problem.dmask_shape())
    if not problem.packed:
        _fill(dmask[:, 0], problem)
        return dmask
    for row, sequence, dense in each_sequence(problem):
        _fill(dmask[row, sequence].unsqueeze(0), dense)
    return dmask


def _fill(dmask: Tensor, problem: Problem) -> None:
    visibility = Visibility(problem, _BLOCK_ROWS, accumulation_dtype(problem.q.dtype))
    if not visibility.blocks:
        return
    w = Workspace(visibility)
    for _ in w.visit(slice(0, len(problem.q)), slice(0, problem.k.shape[2])):
        p = weights(w)
        signed = w.by_head(torch.where(present(w.dropout_factors()) > 0, p, -p))
        # Assigned, not added: a dropped weight that underflows must stay -0.0.
        dmask[:, :, w.tile.rows, w.tile.keys] = signed.to(dmask.dtype)
    if visibility.no_key is not None:
        dmask[:, :, : problem.q.shape[1]].masked_fill_(visibility.no_key[..., None], 0.0)
