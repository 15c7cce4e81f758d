"""Every term of out and lse over all ranks' keys, merged from those of each tile.

With m = lse_b - lse_a, two results over disjoint keys merge as

    out = sigmoid(-m) out_a + sigmoid(m) out_b      d lse = sigmoid(-m) d lse_a + sigmoid(m) d lse_b

A large lse loses the sum's logarithm to rounding, as in a row that is masked with -1e9. The tiles'
shares exp(lse_tile - lse) would then add up to more than 1, so what was lost is kept beside it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import jets
from .._backends.jets import Jet
from .._problem import Problem, Results, Saved, accumulation_dtype, present, term_name
from .circulation import circulate
from .tiles import Tile

Run = Callable[[Problem], Results]


class Attention(NamedTuple):
    out: Jet
    lse: Jet


class Whole(NamedTuple):
    """Of this rank's queries, over all keys."""

    out: Jet
    lse: Jet
    lost: Tensor  # the exact lse, less its term 0


def along_rows(statistics: Jet) -> Jet:
    """(..., H, Sq) as (..., Sq, H, 1)."""
    return jets.linear(lambda x: x.mT.unsqueeze(-1), statistics)


def for_every_term(problem: Problem) -> Problem:
    """The pass that gives all of out and lse on the problem's inputs."""
    earlier = tuple(range(len(problem.inputs) - 1))
    return problem._replace(cotangents=(), needs=frozenset(), saved=Saved(), earlier_terms=earlier)


def attention_of(tile: Problem, run: Run) -> Attention:
    problem = for_every_term(tile)
    results = run(problem)

    def jet(name: str) -> Jet:
        return [*[results[term_name(name, s)] for s in problem.earlier_terms], results[name]]

    return Attention(jet("out"), jet("lse"))


def push(group: dist.ProcessGroup, problem: Problem, run: Run) -> Whole:
    q, wide = problem.q, accumulation_dtype(problem.q.dtype)
    *batch, length, heads, _ = q.shape
    outs = [q.new_zeros(*q.shape[:-1], problem.v.shape[-1], dtype=wide) for _ in problem.inputs]
    # Term 0 of the lse is counted from the largest tile's, its peak.
    lses = [q.new_zeros(*batch, heads, length, dtype=wide) for _ in problem.inputs]
    lses[0].fill_(-torch.inf)
    peaks = torch.full_like(lses[0], torch.finfo(wide).min)

    def merge(tile: Tile, own: Problem) -> Results:
        out, lse = [tile.part_of("out", x) for x in outs], [tile.part_of("lse", x) for x in lses]
        _merge_into(out, lse, tile.part_of("lse", peaks), attention_of(own, run))
        return {}

    circulate(group, for_every_term(problem), merge, {})
    rounded = peaks + lses[0]
    lost = (peaks - rounded + lses[0]).masked_fill_(rounded == -torch.inf, 0.0)
    return Whole([*outs], [rounded, *lses[1:]], lost)


def _merge_into(out: list[Tensor], lse: list[Tensor], peak: Tensor, new: Attention) -> None:
    raised = torch.maximum(peak, present(new.lse[0]))
    old_level, new_level = peak - raised + lse[0], present(new.lse[0]) - raised
    old_lse, new_lse = [old_level, *lse[1:]], [new_level, *new.lse[1:]]
    margin = jets.subtract(new_lse, [*old_lse])
    present(margin[0]).masked_fill_(new_level == -torch.inf, -torch.inf)  # both may have no key
    new_share, old_share = jets.sigmoids(margin)

    # From the last term down, as each reads only those up to itself.
    old_rows, new_rows = along_rows(old_share), along_rows(new_share)
    for s in reversed(range(len(out))):
        out[s].mul_(present(old_rows[0]))
        for share, term in jets.factor_pairs([None, *old_rows[1:]], [*out], s):
            out[s].addcmul_(share, term)
        for share, term in jets.factor_pairs(new_rows, new.out, s):
            out[s].addcmul_(share, term)
    for s in reversed(range(1, len(lse))):
        of_old = present(jets.chain_term([*old_lse], old_share, s))
        lse[s].copy_(of_old + present(jets.chain_term(new_lse, new_share, s)))
    lse[0].copy_(torch.logaddexp(old_level, new_level))
    peak.copy_(raised)
