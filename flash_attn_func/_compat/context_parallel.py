"""Inside torch's `context_parallel`, attention is over the tokens of all ranks."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from .._api.sequence_parallel import (
    Layout,
    gather_sequence,
    sequence_parallel_attn_func,
)
from .._distributed.grid import Grid, names_of
from .._problem import compact
from .._ranks.agreement import serves_the_cpu
from .._ranks.deal import Deal
from .._torch_internals.context_parallel import mesh_and_balancing
from .context_parallel_reruns import watch_reruns


class WholeSequence:
    """That of the open block."""

    def __init__(self) -> None:
        self.mesh, is_balanced = mesh_and_balancing()
        self.layout: Layout = "zigzag" if is_balanced else "contiguous"
        # torch takes the slices to be equal, and so do we where asking would wait for a GPU.
        self.checks_ranks = serves_the_cpu(self.mesh.get_group())
        self.grid = Grid(names_of(self.mesh), self.checks_ranks)
        with self.grid.sharing_errors(None):
            # torch deals the tokens by the place in the mesh, and we by the rank in its group.
            if self.mesh.get_coordinate()[0] != self.grid.rank:
                raise ValueError(f"the ranks of context_parallel's mesh must rise, got {self.mesh}")

    def deals(self, queries: int, keys: int) -> tuple[Deal, Deal]:
        """Of the sequences of which this rank has so many queries and keys."""
        of_q, of_k = zip(*self.grid.lengths({}, None, (queries, keys)), strict=True)
        return self.grid.deal("q", of_q, self.layout), self.grid.deal("k", of_k, self.layout)

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        return gather_sequence(tensor, dim, group=self.mesh, layout=self.layout)

    def own_slice(self, tensor: Tensor, deal: Deal) -> Tensor:
        """Along the last axis."""
        return deal.slice_of(tensor, -1, self.mesh.get_local_rank())

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """The options are those of `sequence_parallel_attn_func`."""
        if self.grid.size > 1:
            watch_reruns()
        where = {"group": self.mesh, "layout": self.layout, "check_ranks": self.checks_ranks}
        return sequence_parallel_attn_func(q, k, v, **where, **options)

    def mask(self, mask: Tensor, queries: int, keys: int) -> Tensor:
        """The whole of a mask that came with so many of this rank's queries and keys."""
        with self.grid.sharing_errors(mask):  # often only the ranks with padding have a mask
            _refuse_causal_bias(mask)
            if self.grid.size == 1:
                return mask
            own = compact(mask)[(None,) * (2 - mask.dim())]
            axis = self._sliced_axis(mask, own, queries, keys)
        return own if axis is None else self.gather(own, axis)

    def _sliced_axis(self, mask: Tensor, own: Tensor, queries: int, keys: int) -> int | None:
        rows, columns = own.shape[-2:]
        if rows == 1 and columns == keys:
            return -1
        if columns == keys:
            raise ValueError(
                f"inside context_parallel, attn_mask of shape {tuple(mask.shape)} says nothing of "
                "the other ranks' keys. Use is_causal, or a mask of the keys alone. For a "
                "transformers model, use attn_implementation='func_attention'"
            )
        if columns > 1 and self.layout == "zigzag":
            raise ValueError(
                "context_parallel has reordered the tokens, so the order of the keys in attn_mask "
                f"of shape {tuple(mask.shape)} cannot be known. Pass a mask of this rank's keys, "
                "or call sequence_parallel_attn_func with the whole mask"
            )
        return -2 if rows == queries else None


def _refuse_causal_bias(mask: Tensor) -> None:
    """Its values are arbitrary, and torch's wrapper leaves it only its class."""
    module = sys.modules.get("torch.nn.attention.bias")
    if module is not None and isinstance(mask, module.CausalBias):
        raise ValueError(
            "inside context_parallel, attn_mask must not be a CausalBias; pass is_causal=True"
        )
