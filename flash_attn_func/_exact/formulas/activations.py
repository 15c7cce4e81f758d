"""Activations of which torch lacks a second derivative."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


def hardsigmoid(input: Tensor) -> Tensor:
    return F.relu6(input + 3) / 6


def silu(input: Tensor) -> Tensor:
    return input * input.sigmoid()


def mish(input: Tensor) -> Tensor:
    return input * F.softplus(input).tanh()


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """After each round, a place holds the sum of twice as many places up to it."""
    sums, reach = torch.atleast_1d(input).movedim(dim, 0), 1
    while reach < len(sums):
        joined = logsumexp(torch.stack([sums[reach:], sums[:-reach]]), 0)
        sums, reach = torch.cat([sums[:reach], joined]), 2 * reach
    return sums.movedim(0, dim).reshape(input.shape)


def logsumexp(input: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    peak = input.detach().real.amax(dim, keepdim=True).nan_to_num(posinf=0.0, neginf=0.0)
    total = (input - peak).exp().sum(dim, keepdim)
    return total.log() + peak.view(total.shape)


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    shifted = _below_its_peak(input, dim, dtype)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    weights = _below_its_peak(input, dim, dtype).exp()
    return weights / weights.sum(dim, keepdim=True)


def _below_its_peak(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    x = x if dtype is None else x.to(torch.promote_types(dtype, x.dtype))
    return x - x.detach().amax(dim, keepdim=True)
