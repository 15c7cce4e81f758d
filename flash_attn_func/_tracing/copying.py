"""A copy that a compiler keeps. It would drop a `clone`, and save the original for backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.operators import LIBRARY


def opaque_copy(tensor: Tensor) -> Tensor:
    """Contiguous, and without a derivative."""
    return torch.ops.flash_attn_func.opaque_copy.default(tensor)


def _kernel(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _vmap_rule(_: Any, in_dims: tuple[int], tensor: Tensor) -> tuple[Tensor, int]:
    return opaque_copy(tensor), in_dims[0]


LIBRARY.define("opaque_copy(Tensor tensor) -> Tensor")
LIBRARY.impl("opaque_copy", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("flash_attn_func::opaque_copy", _kernel, lib=LIBRARY)
torch.library.register_vmap("flash_attn_func::opaque_copy", _vmap_rule, lib=LIBRARY)
