"""Checks of tensor values. ONNX has no assert, but an index out of range is an error there."""

from __future__ import annotations

import torch
from torch import Tensor


def unless(is_bad: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, in a graph that fails if any element of `is_bad` holds."""
    faults = is_bad.long().sum().reshape(1)
    zero = torch.zeros(1, dtype=tensor.dtype, device=tensor.device).index_select(0, faults)
    return tensor + zero.reshape(())


def in_range(indices: Tensor, stop: int | Tensor) -> Tensor:
    """`indices`, which must lie in [0, stop)."""
    wide = indices.long()
    return unless((wide < 0) | (wide >= stop), indices)
