"""How tensors reach the kernels.

Triton vectorises a load only if it knows the strides to be multiples of the vector, and learns
that by compiling anew whenever it changes, as it does with the length. So every operand is made to
consist of whole vectors, its strides are passed in vectors, and the kernel multiplies them back.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._problem import compact, round_up

Arguments = dict[str, Any]

VECTOR = 8  # elements
FAR = 2**60  # offsets are clamped to this, so that adding a window cannot overflow
PLAN_HEADER = 2  # the counts of interior and of edge tiles
_LARGEST_TOKEN_STRIDE = (2**31 - 1) * VECTOR  # it is passed in 32 bits


def padded(dim: int) -> int:
    return round_up(dim, VECTOR)


def tile_width(dim: int) -> int:
    """Tiles are powers of two wide, and tensor cores need 16."""
    return max(16, 1 << (dim - 1).bit_length())


def strides(tensor: Tensor) -> list[int]:
    """Of the three outer axes, in elements; 0 for an axis of size 1."""
    return [s if n > 1 else 0 for n, s in zip(tensor.shape[:3], tensor.stride(), strict=False)]


def is_in_vectors(tensor: Tensor) -> bool:
    """Whether the rows of a 4-D tensor are whole, aligned vectors."""
    first, second, third = strides(tensor)
    whole = (first | second | third | tensor.shape[3]) % VECTOR == 0
    return whole and tensor.stride(3) == 1 and tensor.data_ptr() % 16 == 0


def copy_in_vectors(tensor: Tensor) -> Tensor:
    """Rows are padded with zeros. An expanded outer axis stays expanded."""
    source, dim = compact(tensor), tensor.shape[3]
    allocate = torch.empty if dim == padded(dim) else torch.zeros
    copy = allocate((*source.shape[:3], padded(dim)), dtype=tensor.dtype, device=tensor.device)
    copy[..., :dim] = source
    return copy.expand(*tensor.shape[:3], -1)


def as_operand(tensor: Tensor) -> Tensor:
    """A (batch, tokens, heads, dim) tensor that `load_tile` can read: itself if possible."""
    fits = is_in_vectors(tensor) and strides(tensor)[1] <= _LARGEST_TOKEN_STRIDE
    return tensor if fits else copy_in_vectors(tensor)


def with_strides(**operands: Tensor | None) -> Arguments:
    """Each operand, and its batch, token and head strides as name_b, name_s and name_h."""
    arguments: Arguments = dict(operands)
    for name, tensor in operands.items():
        batch, token, head = (0, 0, 0) if tensor is None else strides(tensor)
        arguments[f"{name}_b"] = batch // VECTOR
        arguments[f"{name}_s"] = token // VECTOR
        arguments[f"{name}_h"] = head // VECTOR
    return arguments


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
