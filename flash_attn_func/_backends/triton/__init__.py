"""Our own fused kernels. docs/triton.md describes them. triton is imported on first use."""

from __future__ import annotations

import torch

from ..._problem import Pass, Problem, Tensors
from ..tiled.dmask import dropout_mask
from . import target
from .configs import largest_dim

PASSES: tuple[Pass, ...] = ("forward", "backward", "tangent", "curvature")
KERNEL_DROPOUT = False

_MOST_TOKENS = 2**29  # sums of a few token indices are 32-bit


def declines(problem: Problem) -> str | None:
    q, k, v = problem.q, problem.k, problem.v
    if reason := target.why_not_on(q.device):
        return reason
    if q.dtype is torch.float64:
        return "it has no float64 kernels"
    if q.dtype is torch.bfloat16 and target.interpreting():
        return "Triton's interpreter cannot multiply bfloat16"
    moving = any(x.mask is not None or x.slopes is not None for x in problem.inputs[1:])
    if moving or any(problem.needs[3:]):
        return "it has no derivative in attn_mask or alibi_slopes"
    dim, limit = max(q.shape[3], v.shape[3]), largest_dim(problem.kind, q.dtype.itemsize)
    if dim > limit:
        return f"its {problem.kind} kernel takes head dims up to {limit} in {q.dtype}, got {dim}"
    if max(q.shape[1], k.shape[1]) > _MOST_TOKENS:
        return f"it takes up to {_MOST_TOKENS} tokens in a batch row"
    return None


def run(problem: Problem) -> Tensors:
    from .passes import run_pass

    with torch.cuda.device_of(problem.q):
        results = run_pass(problem)
    return (*results, None, dropout_mask(problem)) if problem.return_dmask else results
