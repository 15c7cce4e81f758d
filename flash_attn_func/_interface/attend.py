"""Runs a validated request and shapes its result as flash-attn does."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import differentiable_forward
from .._torch_internals.tracers import is_tracing
from .arguments import Request
from .dropout import generator_restored_on_error, with_dropout_source, with_seeds


def attend(request: Request) -> Tensor | tuple[Tensor, ...]:
    problem = request.problem
    if problem.options.dropout_p:
        with generator_restored_on_error(problem.q):
            results = differentiable_forward(with_seeds(with_dropout_source(request)))
    else:
        results = differentiable_forward(problem)
    out, lse = results["out"], results["lse"]
    if request.sinks is not None:
        out, lse = _with_sinks(out, lse, request.sinks)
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


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink joins the denominator, which scales the output by sigmoid(lse - sink)."""
    sinks = sinks.unsqueeze(-1)
    no_key = lse == -torch.inf
    lse = lse.masked_fill(no_key, 0.0)  # infinities would turn higher derivatives into NaN
    margin = lse - sinks
    out = (out * margin.sigmoid().transpose(-2, -1).unsqueeze(-1)).to(out.dtype)
    if is_tracing():  # a graph may go to ONNX, whose log(sigmoid) loses a negative margin
        sink_leads = margin < 0
        lse, margin = torch.where(sink_leads, sinks, lse), torch.where(sink_leads, -margin, margin)
    return out, torch.where(no_key, sinks, lse - F.logsigmoid(margin))
