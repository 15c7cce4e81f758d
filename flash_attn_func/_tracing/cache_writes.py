"""Marks a write to a KV cache in a graph, since the ONNX exporters would silently drop it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.operators import LIBRARY
from .._torch_internals.onnx_export import is_exporting_to_onnx


def written_slots(slots: Tensor) -> Tensor:
    """A copy of `slots`, from an operator that refuses to run during an ONNX export."""
    return torch.ops.flash_attn_func.written_slots.default(slots)


def _kernel(slots: Tensor) -> Tensor:
    if is_exporting_to_onnx():
        raise NotImplementedError(
            "an ONNX graph cannot write k and v into the cache: join them to it with torch.cat, "
            "return the result from the model, and pass k=None and v=None"
        )
    return slots.clone(memory_format=torch.contiguous_format)


def _vmap_rule(_: Any, in_dims: tuple[int], slots: Tensor) -> tuple[Tensor, int]:
    return written_slots(slots), in_dims[0]


LIBRARY.define("written_slots(Tensor slots) -> Tensor")
LIBRARY.impl("written_slots", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("flash_attn_func::written_slots", _kernel, lib=LIBRARY)
torch.library.register_vmap("flash_attn_func::written_slots", _vmap_rule, lib=LIBRARY)
