"""Runs a validated request and shapes its result as flash-attn does."""

from __future__ import annotations

import torch
from torch import Tensor

from .._tracing.graphs import run_or_record
from .arguments import Request
from .dropout import generator_restored_on_error, with_dropout_source, with_seeds
from .sinks import Denominator


def attend(request: Request) -> Tensor | tuple[Tensor, ...]:
    problem = request.problem
    if problem.options.dropout_p:
        with generator_restored_on_error(problem.q):
            results = run_or_record(with_seeds(with_dropout_source(request)))
    else:
        results = run_or_record(problem)
    out, lse = results["out"], results["lse"]
    if problem.options.ring is not None:
        lse = lse[:, : out.shape[2]].contiguous()
    if request.sinks is not None:
        denominator = Denominator.of(lse, request.sinks)
        out = (out * denominator.share_of_keys().transpose(-2, -1).unsqueeze(-1)).to(out.dtype)
        if request.return_lse or request.return_attn_probs:
            lse = denominator.log()
    if request.dtype is not problem.q.dtype:
        out = out.to(request.dtype)
    if problem.packed:
        out, lse = out.squeeze(0), lse.squeeze(0)
    if request.return_lse:
        return out, lse
    if not request.return_attn_probs:
        return out
    lse = lse.detach()
    dmask = results["dmask"].flatten(0, 1) if problem.return_dmask else out.new_empty(0)
    return out, lse.masked_fill(lse == -torch.inf, torch.inf), dmask.to(out.dtype)
