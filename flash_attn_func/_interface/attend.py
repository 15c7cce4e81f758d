"""Runs a validated request and shapes its result as flash-attn does."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import attention
from .arguments import Request
from .dropout import with_dropout_source


def attend(request: Request) -> Any:
    problem, sinks, return_lse, return_attn_probs = request
    if problem.options.dropout_p:
        problem = with_dropout_source(problem, lse_is_used=return_lse or sinks is not None)
    results: Any = attention(problem)
    out, lse = results[:2]
    if sinks is not None:
        out, lse = _with_sinks(out, lse, sinks)
    if problem.packed:
        out, lse = out.squeeze(0), lse.squeeze(0)
    if return_lse:
        return out, lse
    if not return_attn_probs:
        return out
    lse = lse.detach()
    dmask = results[3].flatten(0, 1) if problem.return_dmask else out.new_empty(0)
    return out, lse.masked_fill(lse == -torch.inf, torch.inf), dmask


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink joins the denominator, which scales the output by sigmoid(lse - sink)."""
    sinks = sinks.unsqueeze(-1)
    no_key = lse == -torch.inf
    lse = lse.masked_fill(no_key, 0.0)  # infinities would turn higher derivatives into NaN
    margin = lse - sinks
    out = (out * margin.sigmoid().mT.unsqueeze(-1)).to(out.dtype)
    return out, torch.where(no_key, sinks, lse - F.logsigmoid(margin))
