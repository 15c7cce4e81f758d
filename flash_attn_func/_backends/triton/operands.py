"""How tensors reach the kernels.

Triton vectorises a load only if it knows the strides to be multiples of the vector, and learns
that by compiling anew whenever it changes, as it does with the length. So every operand is made to
consist of whole vectors, its strides are passed in vectors, and the kernel multiplies them back.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from ..._problem import compact, round_up
from .arguments import VECTOR, Dim, Mask, Operand

_LARGEST_TOKEN_STRIDE = 2**31 - 1  # vectors; it is passed in 32 bits
ABSENT, NO_MASK = Operand(), Mask()


def padded(dim: int) -> int:
    return round_up(dim, VECTOR)


@cache
def dim_of(size: int) -> Dim:
    """Tiles are powers of two wide, and tensor cores need 16."""
    return Dim(padded(size), max(16, 1 << (size - 1).bit_length()))


def _in_place(tensor: Tensor) -> Operand | None:
    first, second, third, dim = tensor.shape
    first_stride, second_stride, third_stride, last_stride = tensor.stride()
    first_stride *= first > 1
    second_stride *= second > 1
    third_stride *= third > 1
    is_whole = (first_stride | second_stride | third_stride | dim) % VECTOR == 0
    if not is_whole or last_stride != 1 or tensor.data_ptr() % 16:
        return None
    return Operand(tensor, first_stride // VECTOR, second_stride // VECTOR, third_stride // VECTOR)


def _copied(tensor: Tensor) -> Operand:
    """Rows are padded with zeros. An expanded outer axis stays expanded."""
    source, dim = compact(tensor), tensor.shape[3]
    allocate = torch.empty if dim == padded(dim) else torch.zeros
    copy = allocate((*source.shape[:3], padded(dim)), dtype=tensor.dtype, device=tensor.device)
    copy[..., :dim] = source
    return new_operand(copy.expand(*tensor.shape[:3], -1))


def as_operand(tensor: Tensor | None, dtype: torch.dtype) -> Operand:
    """A (batch, tokens, heads, dim) tensor as `load_tile` reads it. A tangent may come in another
    dtype than its primal."""
    if tensor is None:
        return ABSENT
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    operand = _in_place(tensor)
    if operand is None or operand.token_stride > _LARGEST_TOKEN_STRIDE:
        return _copied(tensor)
    return operand


def new_operand(tensor: Tensor) -> Operand:
    """A new tensor with a padded head dim, as the kernels take it."""
    operand = _in_place(tensor)
    assert operand is not None
    return operand


def as_mask(mask: Tensor | None, batch: int, keys: int) -> Mask:
    """The mask or its tangent, as `load_mask` reads it."""
    if mask is None:
        return NO_MASK
    mask = compact(mask)
    mask = mask.view(torch.uint8) if mask.dtype is torch.bool else mask
    rows = _in_place(mask) or _copied(mask)
    return Mask(*rows, sharing=batch // mask.shape[0], HAS_KEYS=mask.shape[3] == keys)


def in_float32(tensor: Tensor | None) -> Tensor | None:
    """A statistic or the slopes, as the kernels read them."""
    if tensor is None or (tensor.dtype is torch.float32 and tensor.is_contiguous()):
        return tensor
    return tensor.float().contiguous()


def without_padding(tensor: Tensor, dim: int) -> Tensor:
    return tensor if tensor.shape[-1] == dim else tensor[..., :dim]


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
