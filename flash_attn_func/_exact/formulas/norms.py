"""Layers that standardise their input. torch's own treat the mean and deviation as constants."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .distances import vector_norm


def _standardised(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = x - x.mean(tuple(axes), keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(tuple(axes), keepdim=True) + eps)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _affine_by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1,) + (1,) * (x.dim() - 2)
    weight, bias = (None if t is None else t.reshape(shape) for t in (weight, bias))
    return _affine(x, weight, bias)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    count = len(normalized_shape) if isinstance(normalized_shape, Sequence) else 1
    return _affine(_standardised(input, range(-count, 0), eps), weight, bias)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1))
    standardised = _standardised(groups, range(2, groups.dim()), eps)
    return _affine_by_channel(standardised.flatten(1, 2), weight, bias)


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Tensor:
    axes = [0, *range(2, input.dim())]
    return _affine_by_channel(_standardised(input, axes, eps), weight, bias)


def stateless_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    return batch_norm(input, weight, bias, None, None, training, momentum, eps)


def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return group_norm(input, input.shape[1], weight, bias, eps)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """`dim` is the axis that has a length for each index, or -1 for one length in all."""
    if dim == -1:
        return v * (g / vector_norm(v))
    others = [axis for axis in range(v.dim()) if axis != dim % v.dim()]
    return v * (g / (vector_norm(v, 2, others, keepdim=True) if others else v.abs()))
