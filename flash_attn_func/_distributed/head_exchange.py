"""Ranks trade their tokens for a share of the heads, attend, and trade back."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._interface.arguments import Request
from .._problem import Inputs, present
from .._ranks.deal import Deal
from .._torch_internals.process_groups import group_named
from .all_to_all import Move, gather, reshard

_TOKENS, _HEADS = -3, -2


class HeadExchange:
    """Where the ranks do not divide the heads, the last head is repeated until they do. So every
    rank runs the same graph."""

    def __init__(self, group: str, q: Tensor) -> None:
        self.group, self.heads, self.device = group, q.shape[_HEADS], q.device
        self.rank, self.ranks = group_named(group).rank(), group_named(group).size()
        self.share = (self.heads + self.ranks - 1) // self.ranks

    def own_heads(self) -> Tensor:
        return self._padded_heads().narrow(0, self.rank * self.share, self.share)

    def _padded_heads(self) -> Tensor:
        return torch.arange(self.ranks * self.share, device=self.device).clamp(max=self.heads - 1)

    def scatter(self, request: Request, queries: Deal, keys: Deal) -> Request:
        """The request for all of the group's tokens, and this rank's heads."""
        problem = request.problem
        inputs = Inputs(
            self._by_heads(problem.q, queries),
            self._by_heads(problem.k, keys),
            self._by_heads(problem.v, keys),
            self._own_part(problem.mask, 1),
            self._own_part(problem.slopes, -1),
            problem.inputs[0].captured,
        )
        layout = problem.layout
        if layout.q_segments is not None:
            q_ids = kv_ids = gather(self.group, layout.q_segments, -1, queries)
            if layout.kv_segments is not layout.q_segments:
                kv_ids = gather(self.group, present(layout.kv_segments), -1, keys)
            layout = layout._replace(q_segments=q_ids, kv_segments=kv_ids)
        problem = problem._replace(inputs=(inputs,), layout=layout)
        return request._replace(problem=problem, sinks=self._own_part(request.sinks, 0))

    def _by_heads(self, x: Tensor, tokens: Deal) -> Tensor:
        """A kv head is repeated until each copy serves equally many query heads, of one rank."""
        group = max(1, self.heads // max(1, x.shape[_HEADS]))
        served = math.gcd(group, self.share)
        if self.ranks * self.share // served != x.shape[_HEADS]:
            x = x.index_select(_HEADS, self._padded_heads()[::served] // group)
        heads = Deal.contiguous([self.share // served] * self.ranks)
        return reshard(self.group, (x, Move(_HEADS, heads, _TOKENS, tokens)))[0]

    def _own_part(self, x: Tensor | None, axis: int) -> Tensor | None:
        if x is None or x.shape[axis] == 1:
            return x
        if self.heads % self.ranks:
            return x.index_select(axis, self.own_heads())
        return x.narrow(axis, self.rank * self.share, self.share)

    def collect(self, result: Any, queries: Deal, lse_has_derivative: bool) -> Any:
        """From this rank's heads of (out, lse, S_dmask) to its rows of them."""
        if isinstance(result, Tensor):
            return self._by_tokens(queries, (result, _TOKENS, _HEADS))[0]
        out, lse = (result[0], _TOKENS, _HEADS), (result[1], -1, -2)
        if lse_has_derivative:
            return self._by_tokens(queries, out, lse)
        dmask = result[2]
        if dmask.dim() == 4:  # it is empty without dropout, and else padded to a multiple of 128
            (dmask,) = self._by_tokens(queries, (dmask[:, :, : queries.total], -2, -3))
            dmask = F.pad(dmask, (0, 0, 0, -dmask.shape[2] % 128))
        return *self._by_tokens(queries, out), *self._by_tokens(queries, lse), dmask

    def _by_tokens(self, tokens: Deal, *results: tuple[Tensor, int, int]) -> tuple[Tensor, ...]:
        """Each result comes with the axes of its tokens and of its heads."""
        heads = Deal.contiguous([self.share] * self.ranks)
        moves = [(x, Move(rows, tokens, axis, heads)) for x, rows, axis in results]
        moved = reshard(self.group, *moves)
        if self.heads % self.ranks == 0:
            return moved
        pairs = zip(moved, moves, strict=True)
        return tuple(x.narrow(move.join_axis, 0, self.heads).contiguous() for x, (_, move) in pairs)
