"""Tensor arguments as people write them: checked, converted and moved to the right device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._problem import accumulation_dtype, is_autocasting
from .._torch_internals.sizes import is_assured, is_known
from .scalars import LONGEST, describe
from .unstacking import unstack

FP8 = torch.float8_e4m3fn


def check_rank(name: str, value: object, axes: tuple[str, ...]) -> None:
    if not isinstance(value, Tensor) or value.is_nested or value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {type(value).__name__}")
    if value.dim() != len(axes):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), got {tuple(value.shape)}")


def attention_dtype(tensor: Tensor) -> torch.dtype:
    """Its own dtype, or the one that autocast gives an input of SDPA."""
    kind, dtype = tensor.device.type, tensor.dtype
    if is_autocasting(kind):
        return dtype if dtype is torch.float64 else torch.get_autocast_dtype(kind)
    return dtype


def _as_tensor(
    name: str, value: object, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
            # torch.tensor would silently detach the items.
            return torch.stack([_as_tensor(name, item, device, dtype).to(device) for item in value])
        return torch.tensor(value, dtype=dtype, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise TypeError(f"{name} must be a tensor or a list of numbers, got {value!r}") from None


def as_floats(name: str, value: object, device: torch.device, dtype: torch.dtype) -> Tensor:
    tensor = _as_tensor(name, value, device, dtype)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {describe(tensor)}")
    return tensor.to(device, dtype)


def as_integers(
    name: str, value: object, device: torch.device, dtype: torch.dtype | None = torch.int64
) -> Tensor:
    tensor = _as_tensor(name, value, device)
    if not isinstance(value, Tensor) and tensor.numel() == 0:
        tensor = tensor.long()
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
        raise TypeError(f"{name} must hold integers, got {describe(tensor)}")
    return tensor.to(device, dtype)


def as_int32(indices: Tensor) -> Tensor:
    """Clamped, since a wrapped value could pass for a valid one."""
    return indices if indices.dtype is torch.int32 else indices.long().clamp(-1, LONGEST).int()


def broadcasts(size: int, full: int) -> bool:
    """A size that depends on data is taken to be the full one, which the graph then asserts."""
    return is_known(size == full) or is_known(size == 1) or is_assured(size == full)


def as_broadcast(
    name: str, tensor: Tensor, axes: dict[str, int], exact_last: bool = True
) -> Tensor:
    """Expand to the named sizes. With `exact_last`, the last axis must be given in full."""
    shape, sizes = tuple(tensor.shape), tuple(axes.values())
    fits = len(shape) <= len(sizes) and all(
        broadcasts(given, size) for given, size in zip(shape[::-1], sizes[::-1], strict=False)
    )
    if not fits or (exact_last and not (shape and is_assured(shape[-1] == sizes[-1]))):
        raise ValueError(f"{name} must fit ({', '.join(axes)}) = {sizes}, got shape {shape}")
    return tensor.expand(sizes)


def as_sinks(name: str, sinks: object, q: Tensor) -> Tensor:
    """One logit for each of q's heads."""
    logits = as_floats(name, sinks, q.device, accumulation_dtype(q.dtype))
    return as_broadcast(name, logits, {"heads": q.shape[-2]})


def unpack(name: str, packed: Any, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Split "kv" or "qkv" into one view for each letter of its name."""
    axes = (*axes[:-2], str(len(name)), *axes[-2:])
    check_rank(name, packed, axes)
    if packed.shape[-3] != len(name):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), got {tuple(packed.shape)}")
    return tuple(unstack(packed))
