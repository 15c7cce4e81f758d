"""The product of the values that share an index, by multiplications alone, so zeros are no case."""

from __future__ import annotations

import torch
from torch import Tensor


def scatter_product(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if input.dim() == 0:
        return scatter_product(
            input[None], 0, index.reshape(-1), src.reshape(-1), reduce, include_self=include_self
        )[0]
    if index.numel() == 0:
        return input.clone()
    index, order = index.long().movedim(dim, -1).sort()
    products = src.movedim(dim, -1).gather(-1, order)
    place = torch.arange(index.shape[-1], device=index.device)
    # A running product within each run of equal indices, whose reach doubles in each step.
    for step in range((index.shape[-1] - 1).bit_length()):
        continues = (index == index.roll(2**step, -1)) & (place >= 2**step)
        products = products * torch.where(continues, products.roll(2**step, -1), 1)
    is_last = (index != index.roll(-1, -1)) | (place == index.shape[-1] - 1)
    zeros = torch.zeros_like(input).movedim(dim, -1)
    totals = zeros.scatter_add(-1, index, torch.where(is_last, products, 0)).movedim(-1, dim)
    is_reached = zeros.bool().scatter(-1, index, True).movedim(-1, dim)
    return torch.where(is_reached, totals * input if include_self else totals, input)
