"""Score and mask functions on all pairs at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._mods.program import Evaluator, Node, depending_on
from ..._problem import Problem, present
from .spellings import as_tensor, meaning
from .tokens import Tokens, of_each_query


class Modified(NamedTuple):
    scores: Tensor
    visible: Tensor | None
    fault: Tensor | None  # as in `Stage`


def modified(problem: Problem, tokens: Tokens, scores: Tensor) -> Modified:
    program = _ProgramInGraph(problem)
    stage = program.stage
    place = stage.scores[0] if stage.scores else None
    result, visible, fault = program.values([place, stage.visible, stage.fault], tokens, [scores])
    if result is not None:
        is_full = place in depending_on(stage.nodes, "score")
        scores = result if is_full else result.expand_as(scores)
    return Modified(scores, visible, fault)


class _ProgramInGraph(Evaluator[Tokens]):
    def constant(self, number: float, dtype: torch.dtype) -> Tensor:
        return as_tensor(number, dtype, self.problem.q.device)

    def position(self, name: str, pairs: Tokens) -> Tensor:
        q, layout = self.problem.q, self.problem.layout
        if name == "batch":
            return of_each_query(present(layout.sequence_ids).unsqueeze(2), pairs.sequences)
        if name == "head":
            return torch.arange(q.shape[2], device=q.device)[:, None, None]
        return pairs.queries if name == "query" else pairs.keys

    def load(self, captured: Tensor, indices: Sequence[Tensor], pairs: Tokens) -> Tensor:
        table = captured[0]  # only vmap gives it more than one batch row
        if not indices:
            return table.reshape(1)
        place = self.constant(0, torch.int64)
        for index, size in zip(indices, table.shape, strict=True):
            extent = self.constant(size, torch.int64)
            place = place * extent + torch.remainder(index, extent)
        return table.reshape(-1)[place]

    def operation(self, node: Node) -> Callable[..., Tensor]:
        return meaning(node.op, node.kind)
