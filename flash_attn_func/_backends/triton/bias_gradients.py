"""The gradients of the mask and the slopes, summed in a fixed order and without atomics.

How the mask's is found depends on its shape:

    one value for each query   the lse's cotangent, which is what a row of dS sums to
    one value for each key     the sweep by key sums dS over the queries
    a matrix                   the sweep by query writes dS, in rounds if programs would share it
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._problem import Problem, present
from . import kernels
from .arguments import Arguments, MaskRound
from .operands import padded, without_padding
from .sweeps import Sweeps

MaskForm = Literal["queries", "keys", "matrix"]
_SUMMED_TOKENS = 512


class Round(NamedTuple):
    """One launch of the sweep by query. See `kernels.bias_gradients.place_in_round`."""

    turn: MaskRound
    matrices: int  # of (batch, head)


def wanted_mask_form(problem: Problem) -> MaskForm | None:
    if "mask" not in problem.needs:
        return None
    _, _, rows, keys = present(problem.mask).shape
    return "queries" if keys == 1 else "keys" if rows == 1 else "matrix"


def summed_to_mask(parts: Tensor, mask: Tensor) -> Tensor:
    """`parts` is (Bm * any, H or 1, any, any), with the parts of one batch row adjacent."""
    by_row = parts.unflatten(0, (mask.shape[0], -1))
    return by_row.sum_to_size(mask.shape[0], 1, *mask.shape[1:])[:, 0].to(mask.dtype)


def gradient_by_query(problem: Problem, dlse: Tensor) -> Tensor:
    has_key = present(problem.saved.lse) != -torch.inf
    return summed_to_mask(dlse.where(has_key, 0)[..., None], present(problem.mask))


class MatrixGradient:
    """The batch rows and heads that share a matrix of the mask add to its gradient in turn, one
    launch after another. So that a launch fills the GPU, a few at a time have a copy each."""

    def __init__(self, sweeps: Sweeps, sweep: str) -> None:
        self._mask = present(sweeps.problem.mask)
        rows, heads, queries, keys = self._mask.shape
        self._run = sweeps.batch // rows * sweeps.heads
        sharers = self._run // heads
        programs = rows * heads * -(-queries // sweeps.candidates(sweep)[0].own)
        copies = min(sharers, -(-sweeps.target.processors // programs))
        self._round_size, self._is_shared = copies * heads, sharers > 1
        dtype = torch.float32 if self._is_shared else self._mask.dtype
        # Hidden tiles are never written.
        self._copies = sweeps.zeros(rows * copies, heads, queries, padded(keys), dtype=dtype)

    def rounds(self) -> list[Round]:
        run, size, rows = self._run, self._round_size, self._mask.shape[0]
        return [
            Round(
                MaskRound(self._copies, run, first, size, ADDS=self._is_shared),
                matrices=rows * min(size, run - first),
            )
            for first in range(0, run, size)
        ]

    def result(self) -> Tensor:
        return summed_to_mask(without_padding(self._copies, self._mask.shape[3]), self._mask)


def summed_to_slopes(sweeps: Sweeps, terms: Tensor) -> Tensor:
    """From a term for each query, (B, H, Sq), to (B, N, H)."""
    offsets = sweeps.problem.layout.cu_seqlens_q
    if offsets is None:
        return terms.sum(2)[:, None]
    sequences = offsets.shape[1] - 1
    sums = sweeps.empty(sweeps.batch, sequences, sweeps.heads)
    arguments: Arguments = {"terms": terms, "offsets": offsets.contiguous(), "sums": sums}
    arguments.update(sequences=sequences, heads=sweeps.heads, tokens=sweeps.queries)
    sweeps.run_small(kernels.sum_sequences, sums.numel(), arguments | {"TOKENS": _SUMMED_TOKENS})
    return sums
