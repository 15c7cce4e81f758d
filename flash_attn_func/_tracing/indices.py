"""A check of indices that a graph keeps, since its result is the indices."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.operators import LIBRARY
from .._core.value_checks import check_once, check_range
from .._torch_internals.onnx_export import is_exporting_to_onnx
from .onnx import in_range


def checked_indices(indices: Tensor, stop: int | Tensor, name: str) -> Tensor:
    """A copy in int64 of `indices`, which must lie in [0, stop). Works under vmap and compile."""
    if is_exporting_to_onnx():
        return in_range(indices.long(), stop)
    operator = torch.ops.flash_attn_func.checked_indices.default
    if isinstance(stop, Tensor):  # a size under torch.jit.trace, which would freeze a SymInt
        return operator(indices, 0, name, stop)
    return operator(indices, stop, name)


def _checked_indices_kernel(
    indices: Tensor, stop: int, name: str, traced_stop: Tensor | None = None
) -> Tensor:
    """A repeated check is spared, but never the copy, so an edit that torch cannot see counts."""
    stop = stop if traced_stop is None else int(traced_stop)
    copy = indices.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    check_once(name, indices, (stop,), lambda: check_range(copy, stop, name))
    return copy


def _checked_indices_fake(indices: Tensor, *_: object) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.int64)


def _checked_indices_vmap(
    _: Any, in_dims: Any, indices: Tensor, stop: int, name: str, traced_stop: Tensor | None = None
) -> tuple[Tensor, int]:
    return checked_indices(indices, stop if traced_stop is None else traced_stop, name), in_dims[0]


_CHECKED_INDICES = "flash_attn_func::checked_indices"
LIBRARY.define(
    "checked_indices(Tensor indices, SymInt stop, str name, Tensor? traced_stop=None) -> Tensor"
)
LIBRARY.impl("checked_indices", _checked_indices_kernel, "CompositeExplicitAutograd")
torch.library.register_fake(_CHECKED_INDICES, _checked_indices_fake, lib=LIBRARY)
torch.library.register_vmap(_CHECKED_INDICES, _checked_indices_vmap, lib=LIBRARY)
