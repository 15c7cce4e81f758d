"""How tensors reach the kernels.

Triton vectorises a load only if it knows the strides to be multiples of the vector, and learns
that by compiling anew whenever it changes, as it does with the length. So every operand is made to
consist of whole vectors, its strides are passed in vectors, and the kernel multiplies them back.
"""

from __future__ import annotations

from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._problem import compact, round_up

Arguments = dict[str, Any]

VECTOR = 8  # elements
FAR = 2**60  # offsets are clamped to this, so that adding a window cannot overflow
PLAN_HEADER = 2  # the counts of interior and of edge tiles
_LARGEST_TOKEN_STRIDE = 2**31 - 1  # vectors; it is passed in 32 bits


class Operand(NamedTuple):
    """A 4-D tensor whose rows are whole, aligned vectors, and its outer strides in vectors."""

    tensor: Tensor | None = None
    first_stride: int = 0
    second_stride: int = 0
    third_stride: int = 0


ABSENT = Operand()


def padded(dim: int) -> int:
    return round_up(dim, VECTOR)


def tile_width(dim: int) -> int:
    """Tiles are powers of two wide, and tensor cores need 16."""
    return max(16, 1 << (dim - 1).bit_length())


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
    if operand is None or operand.second_stride > _LARGEST_TOKEN_STRIDE:
        return _copied(tensor)
    return operand


def new_operand(tensor: Tensor | None) -> Operand:
    """A new tensor with a padded head dim, as the kernels take it."""
    operand = ABSENT if tensor is None else _in_place(tensor)
    assert operand is not None
    return operand


@cache
def _with_stride_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name + suffix for name in names for suffix in ("", "_b", "_s", "_h"))


def with_strides(**operands: Operand) -> Arguments:
    """Each operand, and its batch, token and head strides as name_b, name_s and name_h."""
    values = chain.from_iterable(operands.values())
    return dict(zip(_with_stride_names(tuple(operands)), values, strict=True))


def mask_arguments(name: str, mask: Tensor | None, batch: int, keys: int) -> Arguments:
    """The mask or its tangent, as `load_mask` reads it."""
    operand, sharing, has_keys = ABSENT, 1, False
    if mask is not None:
        mask = compact(mask)
        sharing, has_keys = batch // mask.shape[0], mask.shape[3] == keys
        mask = mask.view(torch.uint8) if mask.dtype is torch.bool else mask
        operand = _in_place(mask) or _copied(mask)
    return {
        name: operand.tensor,
        f"{name}_sharing": sharing,
        f"{name}_batch": operand.first_stride,
        f"{name}_head": operand.second_stride,
        f"{name}_row": operand.third_stride,
        f"{name.upper()}_HAS_KEYS": has_keys,
    }


def in_float32(tensor: Tensor | None) -> Tensor | None:
    """A statistic or the slopes, as the kernels read them."""
    if tensor is None or (tensor.dtype is torch.float32 and tensor.is_contiguous()):
        return tensor
    return tensor.float().contiguous()


def without_padding(tensor: Tensor, dim: int) -> Tensor:
    return tensor if tensor.shape[-1] == dim else tensor[..., :dim]


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
