"""What programs can observe of torch's SDPA besides its values, and so come to rely on.

              torch's fused kernels              its unfused fallback
result        laid out like the query, and       contiguous, and free to be edited
              kept for the backward pass
bool mask     copied                             copied
float mask    kept, unless autocast copies it    not kept
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._interface.tensors import attention_dtype
from ..._problem import compact
from ..._problem.keeping import is_recorded, unexpanded
from ..._torch_internals import may_carry_derivative
from ..._torch_internals.sizes import are_known_descending, are_known_equal, is_known
from ..._torch_internals.tracers import is_compiling_only, is_jit_tracing, is_tracing
from ..._tracing.copying import opaque_copy

_TORCH_FUSES_GQA_ON_CPU = torch.__version__ >= "2.9"
_TORCH_FUSES_BROADCAST_HEADS = _TORCH_FUSES_THREE_AXES = torch.__version__ >= "2.14"


def torch_would_fuse(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, gqa: bool
) -> bool:
    """torch's rule on the CPU. Elsewhere, the conditions that all of its kernels share."""
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        return False
    last_strides = query.stride(3), key.stride(3), value.stride(3)
    if not are_known_equal((q[0], k[0], k[1], *last_strides), (k[0], v[0], v[1], 1, 1, 1)):
        return False
    gqa = gqa or (_TORCH_FUSES_BROADCAST_HEADS and is_known(k[1] == 1))
    if not (gqa and (_TORCH_FUSES_GQA_ON_CPU or not query.is_cpu)) and not is_known(q[1] == k[1]):
        return False
    if not query.is_cpu:
        return query.dtype is not torch.float64
    plain_mask = mask is None or (mask.dim() in (2, 4) and not mask.requires_grad)
    return plain_mask and not dropout_p and is_known(q[3] == v[3]) and not is_known(k[2] == 0)


def torch_would_fuse_as_one_row(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, gqa: bool
) -> bool:
    """Whether torch gives tensors of three axes a fourth, and then fuses them."""
    if not (_TORCH_FUSES_THREE_AXES and query.dim() == key.dim() == value.dim() == 3):
        return False
    mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
    return torch_would_fuse(query[None], key[None], value[None], mask, dropout_p, gqa)


def mask_to_keep(mask: Tensor, operands: tuple[object, ...], fused: bool) -> Tensor:
    """A copy at the mask's own size, where torch would leave the caller free to refill it."""
    if not is_recorded(*operands) or may_carry_derivative(mask):
        return mask
    kept_by_torch = fused and mask.is_floating_point() and mask.dtype is attention_dtype(mask)
    if kept_by_torch and not mask.is_inference():
        return mask
    if not is_tracing():
        return unexpanded(mask).clone()
    # Only torch.compile guards on strides, and so can tell an expanded mask from a full one.
    return opaque_copy(compact(mask)) if is_compiling_only() else mask


def as_unfused_result(out: Tensor) -> Tensor:
    if is_jit_tracing() or is_recorded(out):  # a trace is checked again without grad
        return out.clone(memory_format=torch.contiguous_format)
    return out.contiguous()


def as_fused_result(out: Tensor, query: Tensor) -> Tensor:
    """`out` is (batch, heads, length, dim), and dense with its two middle axes in either order."""
    batch, heads, length, _ = query.stride()
    if are_known_descending(batch, length, heads, 1) and are_known_descending(
        out.stride(2), out.stride(1)
    ):
        return out
    if are_known_descending(batch, heads, length, 1):
        return out.contiguous()
    return laid_out_like(query, out)


def laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    strides = torch.empty_like(query).stride()
    outside = [sum(is_known(other > own) for other in strides[:3]) for own in strides[:3]]
    order = [*sorted(range(3), key=outside.__getitem__), 3]
    return out.permute(order).contiguous().movedim((0, 1, 2, 3), order)
