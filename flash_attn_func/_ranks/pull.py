"""The gradients of attention over all ranks' keys, as sums of those of each tile.

A tile with the results (o, l) has the share w = exp(l - lse) of each row. For the cotangents G of
out and c of lse, its own are

    w G  for o            w (<G, o - out> + c)  for l

All of these are jets. A kernel that takes the whole lse needs neither o nor l.
"""

from __future__ import annotations

from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import jets, selection
from .._backends.jets import Jet
from .._problem import ROLES, Outputs, Problem, Results, Saved, accumulation_dtype, named, present
from .circulation import circulate
from .push import Run, Whole, along_rows, attention_of
from .tiles import Tile


def pull(group: dist.ProcessGroup, problem: Problem, whole: Whole, run: Run) -> Results:
    inputs, wide = named(problem.inputs[0]), accumulation_dtype(problem.q.dtype)
    sources = {name: name.partition(".")[0] for name in problem.result_names}
    sums = {
        name: x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, wide))
        for name, x in zip(sources, map(inputs.__getitem__, sources.values()), strict=True)
    }
    of_keys = {name: sums[name] for name in sums if ROLES.get(sources[name]) == "keys"}
    pullback = _Pullback(problem, whole, run)

    def visit(tile: Tile, own: Problem) -> Results:
        gradients = pullback.of(tile, own)
        for name in sums.keys() - of_keys.keys():
            tile.part_of(sources[name], sums[name]).add_(gradients[name])
        return {name: gradients[name] for name in of_keys}

    circulate(group, problem._replace(saved=Saved()), visit, of_keys)
    return {name: sums[name].to(inputs[source].dtype) for name, source in sources.items()}


class _Pullback:
    def __init__(self, problem: Problem, whole: Whole, run: Run) -> None:
        self.problem, self.whole, self.run = problem, whole, run
        self.wide = accumulation_dtype(problem.q.dtype)

    def of(self, tile: Tile, own: Problem) -> Results:
        if own.kind == "backward" and own.q.numel() and selection.takes_whole_lse(own):
            cotangent = own.cotangents[0]._replace(lse=tile.part_of("lse", self._shift))
            lse = tile.part_of("lse", present(self.whole.lse[0]))
            direct = own._replace(cotangents=(cotangent,), whole_lse=lse)
            if (gradients := selection.run_with_whole_lse(direct)) is not None:
                return gradients
        return self.run(self._as_a_softmax_of_its_own(tile, own))

    @cached_property
    def _shift(self) -> Tensor:
        """c - <G, out>"""
        (cotangent,) = self.problem.cotangents
        delta = self._dot(present(cotangent.out), present(self.whole.out[0]))
        return -delta if cotangent.lse is None else cotangent.lse - delta

    def _dot(self, a: Tensor, b: Tensor) -> Tensor:
        return (a.to(self.wide) * b).sum(-1).mT

    def _as_a_softmax_of_its_own(self, tile: Tile, problem: Problem) -> Problem:
        own, dtype = attention_of(problem, self.run), problem.q.dtype
        lse = jets.linear(lambda x: tile.part_of("lse", x), self.whole.lse)
        out = jets.linear(lambda x: tile.part_of("out", x).to(self.wide), self.whole.out)
        d_out: Jet = [x.out for x in problem.cotangents]
        d_lse: Jet = [x.lse for x in problem.cotangents]

        margin = jets.subtract(own.lse, lse)
        level = present(margin[0]) - tile.part_of("lse", self.whole.lost)
        share = jets.exp(margin, level.exp().masked_fill_(present(own.lse[0]).isneginf(), 0.0))
        shift = jets.add(jets.product(d_out, jets.subtract(own.out, out), self._dot), d_lse)
        for_out = jets.linear(lambda x: x.to(dtype), jets.product(along_rows(share), d_out))
        cotangents = tuple(map(Outputs, for_out, jets.product(share, shift)))
        tangents = (own.out[1], own.lse[1]) if len(problem.inputs) == 2 else (None, None)
        return problem._replace(
            cotangents=cotangents, saved=Saved(own.out[0], own.lse[0], *tangents)
        )
