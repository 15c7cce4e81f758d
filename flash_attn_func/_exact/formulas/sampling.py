"""Layers that gather from their input, or spread it out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Sizes = int | Sequence[int]

_LINEAR, _NEAREST, _CUBIC = range(3)  # grid_sample's modes
_ZEROS, _BORDER, _REFLECTION = range(3)  # its padding modes
_CUBIC_A = -0.75  # the free coefficient of cubic convolution
_SUM, _MEAN, _MAX = range(3)  # embedding_bag's modes


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    sizes = input.shape[2:]
    coordinates = grid.flatten(1, -2).unbind(-1)[::-1]  # the grid lists the last axis first
    taps = [
        _taps(coordinate, size, interpolation_mode, padding_mode, align_corners)
        for coordinate, size in zip(coordinates, sizes, strict=True)
    ]
    pixels, terms = input.flatten(2), []
    for corner in itertools.product(*taps):
        index, weight = corner[0]
        for (place, share), size in zip(corner[1:], sizes[1:], strict=True):
            index, weight = index * size + place, weight * share
        index = index.unsqueeze(1).expand(-1, pixels.shape[1], -1)
        terms.append(pixels.gather(2, index) * weight.unsqueeze(1))
    return sum(terms[1:], terms[0]).unflatten(2, grid.shape[1:-1])


def _taps(
    coordinate: Tensor, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The pixels along one axis that each sample reads, with their weights."""
    x = (coordinate + 1) * (size - 1) / 2 if align_corners else ((coordinate + 1) * size - 1) / 2
    if mode != _CUBIC:
        x = _brought_inside(x, size, padding, align_corners)
    left = x.detach().floor()
    t = x - left
    if mode == _NEAREST:
        taps = [(x.detach().round(), torch.ones_like(t))]
    elif mode == _LINEAR:
        taps = [(left, 1 - t), (left + 1, t)]
    else:
        weights = _far(t + 1), _near(t), _near(1 - t), _far(2 - t)
        places = [_brought_inside(left + i, size, padding, align_corners) for i in range(-1, 3)]
        taps = list(zip(places, weights, strict=True))
    return [
        (place.long().clamp(0, size - 1), weight * ((place >= 0) & (place < size)))
        for place, weight in taps
    ]


def _near(distance: Tensor) -> Tensor:
    return ((_CUBIC_A + 2) * distance - (_CUBIC_A + 3)) * distance.square() + 1


def _far(distance: Tensor) -> Tensor:
    return _CUBIC_A * (((distance - 5) * distance + 8) * distance - 4)


def _brought_inside(x: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _ZEROS:
        return x
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and span > 0:
        x = low + span - ((x - low) % (2 * span) - span).abs()
    # Unlike clamp, and like torch's kernel, this has no slope on the border itself.
    return x.masked_fill(x <= 0, 0).masked_fill(x >= size - 1, size - 1)


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The whole result, and then its margins, since `output_padding` is what torch fails on."""
    rank = weight.dim() - 2
    convolve: Callable[..., Tensor] = getattr(F, f"conv_transpose{rank}d")
    whole = convolve(input, weight, None, stride, 0, 0, groups, dilation)
    cuts, extras = (_for_each_axis(sizes, rank)[::-1] for sizes in (padding, output_padding))
    margins = [(-cut, extra - cut) for cut, extra in zip(cuts, extras, strict=True)]
    out = F.pad(whole, [margin for pair in margins for margin in pair])
    return out if bias is None else out + bias.reshape((-1,) + (1,) * rank)


def _for_each_axis(sizes: Sizes, rank: int) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return listed * rank if len(listed) == 1 else listed


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    count = len(offsets) - include_last_offset
    places = torch.arange(len(indices), device=indices.device)
    bags = torch.searchsorted(offsets.contiguous(), places, right=True) - 1
    if padding_idx is not None:  # to a spare bag, as are any indices after the last offset
        bags = bags.masked_fill(indices == padding_idx % len(weight), count)
    rows = F.embedding(indices, weight)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(1)
    empty = rows.new_zeros(count + 1, rows.shape[1])
    if mode == _MAX:
        lowest = rows.new_full(empty.shape, -math.inf)
        peaks = lowest.scatter_reduce(0, bags.unsqueeze(1).expand_as(rows), rows.detach(), "amax")
        shares = (rows == peaks[bags]).to(rows.dtype)
    else:
        shares = torch.ones_like(rows[:, :1])
    totals = empty.index_add(0, bags, rows * shares)
    if mode != _SUM:
        totals = totals / empty.index_add(0, bags, shares.expand_as(rows)).clamp_min(1)
    return totals[:count]
