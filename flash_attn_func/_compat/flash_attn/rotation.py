"""The arithmetic of rotary embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._api.leaf import leaf
from ..._interface.scalars import describe
from ..._interface.tensors import check_rank
from ..._problem import accumulation_dtype
from ..._torch_internals import is_vmapped, may_carry_derivative
from ..._tracing.indices import checked_indices


def check_tables(names: tuple[str, str], cos: Tensor, sin: Tensor, x: Tensor) -> None:
    if not x.is_floating_point():
        raise TypeError(f"the tensor to rotate must be floating point, got {describe(x)}")
    for name, table in zip(names, (cos, sin), strict=True):
        check_rank(name, table, ("positions", "rotary_dim / 2"))
        if not table.is_floating_point():
            raise TypeError(f"{name} must be floating point, got {describe(table)}")
        if table.device != x.device:
            raise ValueError(f"{name} must be on {x.device}, got {table.device}")
    if cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"{names[0]} and {names[1]} must have one shape, with at most {x.shape[-1] // 2} "
            f"columns, got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is (..., heads, headdim), and the tables (..., rotary_dim / 2). Rounds once."""
    half, wide = cos.shape[-1], accumulation_dtype(x.dtype)
    cos, sin = cos.to(wide).unsqueeze(-2), sin.to(wide).unsqueeze(-2)
    axis, shape = (-1, (half, 2)) if interleaved else (-2, (2, half))
    real, imaginary = x[..., : 2 * half].to(wide).reshape(*x.shape[:-1], *shape).unbind(axis)
    parts = (real * cos).addcmul(imaginary, -sin), (real * sin).addcmul(imaginary, cos)
    rotated = torch.stack(parts, axis).flatten(-2).to(x.dtype)
    return rotated if 2 * half == x.shape[-1] else torch.cat([rotated, x[..., 2 * half :]], -1)


def is_mapped_or_differentiated(tensor: Tensor) -> bool:
    return is_vmapped(tensor) or may_carry_derivative(tensor)


@leaf
def unless_constant(buffer: Tensor, default: Tensor, unset_name: str | None = None) -> Tensor:
    """The buffer if a transform varies it, else the default. A leaf, because Dynamo cannot tell.

    `unset_name` names a buffer that was made on the meta device, and should be empty memory.
    """
    if is_mapped_or_differentiated(buffer):
        return buffer.to(default.device)
    if unset_name is None or buffer.is_meta or buffer.dtype is not torch.float32:
        return default
    if buffer.shape != default.shape:
        return default
    # Both buffers are positive and strictly monotonic, which empty memory hardly ever is.
    buffer = buffer.to(default.device)
    steps = (buffer[1:] - buffer[:-1]) * (default[1:] - default[:-1])
    differs = (buffer - default).abs() > 1e-5 * default
    is_filled = (buffer > 0).all() & (steps > 0).all() & differs.any()
    rule = (
        f"RotaryEmbedding's {unset_name} was made on the meta device and then filled in place. To "
        f"use those values, assign them: module.{unset_name} = module.{unset_name}. Until then, "
        "the count of such buffers"
    )
    return default + checked_indices(is_filled.long(), 1, rule)
