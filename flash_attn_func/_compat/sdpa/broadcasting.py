"""SDPA takes any number of leading axes, which broadcast. The core takes a batch and heads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor

from ..._interface.arguments import MASK_DTYPES, heads_first_request
from ..._interface.attend import attend
from ..._interface.scalars import describe
from ..._interface.tensors import as_broadcast, broadcasts
from ..._problem.keeping import unexpanded
from ..._torch_internals.sizes import are_known_equal, is_assured, is_known
from ..._torch_internals.tracers import is_jit_tracing


def attend_any_rank(
    leading: tuple[int, ...], tensors: list[Tensor], enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    """`tensors` are the query, key, value and any mask, each with all the leading axes."""
    # Kernels take far more batch rows than heads, so a lone leading axis is the batch.
    has_heads = len(leading) > 1 or (enable_gqa and len(leading) == 1)
    *batch, heads = leading if has_heads else (*leading, 1)
    if not has_heads:
        tensors = [x.unsqueeze(-3) for x in tensors]
    if not batch:
        batch, tensors = [1], [x.unsqueeze(0) for x in tensors]
    out = _attend_folded(batch, heads, *tensors, **options)
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[-2:])


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def result_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's shape before its last two axes."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got {describe(tensor)}")
        if tensor.dim() < 2:
            raise ValueError(
                f"{name} must have shape (..., length, dim), got {tuple(tensor.shape)}"
            )
    (*q, _, dim), (*k, length, key_dim), (*v, value_length, _) = query.shape, key.shape, value.shape
    try:
        if not is_assured(dim == key_dim):
            raise _Mismatch("query and key must have one last dimension")
        if not is_assured(length == value_length):
            raise _Mismatch("key and value must have one length")
        return _broadcast(q, k, v, enable_gqa)
    except _Mismatch as requirement:
        shapes = f"query {tuple(query.shape)}, key {tuple(key.shape)}, value {tuple(value.shape)}"
        raise ValueError(f"{requirement}, got {shapes}") from None


class _Mismatch(Exception):
    """Says what the shapes should be."""


def _broadcast(q: list[int], k: list[int], v: list[int], enable_gqa: bool) -> tuple[int, ...]:
    rank = max(len(q), len(k), len(v))
    shapes = [1] * (rank - len(q)) + q, [1] * (rank - len(k)) + k, [1] * (rank - len(v)) + v
    if enable_gqa and rank > 0:
        heads = shapes[0][-1]
        for shape in shapes[1:]:
            if not is_known(shape[-1] == heads) and not (
                is_assured(shape[-1] != 0) and is_assured(heads % shape[-1] == 0)
            ):
                raise _Mismatch("the heads of key and value must divide the heads of query")
            shape[-1] = heads
    if are_known_equal(shapes[0] + shapes[1], shapes[1] + shapes[2]) and not is_jit_tracing():
        return tuple(shapes[0])
    leading = []
    for axis in zip(*shapes, strict=True):
        full = axis[0]
        # Comparing with 1 can pin an exported size.
        if not all(is_known(size == full) for size in axis):
            full = next(size for size in axis if not is_known(size == 1))
        if not all(broadcasts(size, full) for size in axis):
            hint = "" if enable_gqa else " (grouped heads need enable_gqa=True)"
            raise _Mismatch(f"the leading axes must broadcast{hint}")
        leading.append(_traced_broadcast(axis) if is_jit_tracing() else full)
    return tuple(leading)


def _traced_broadcast(sizes: Sequence[object]) -> Any:
    """torch.jit.trace gives sizes as tensors. It would keep any choice between them in Python,
    though a 1 in the example may be longer in a later call, and a longer axis may be 1."""
    traced = [size for size in sizes if isinstance(size, Tensor)]
    return reduce(lambda first, second: torch.where(first == 1, second, first), traced)


def check_mask(mask: object, scores: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(mask, Tensor) or mask.dtype not in MASK_DTYPES:
        raise TypeError(f"attn_mask must be a bool or floating tensor, got {describe(mask)}")
    if mask.device != device:
        raise ValueError(f"attn_mask must be on query's device, {device}, got {mask.device}")
    names = [f"axis {axis}" for axis in range(len(scores) - 2)] + ["length_q", "length_k"]
    as_broadcast("attn_mask", mask, dict(zip(names, scores, strict=True)), exact_last=False)


def _attend_folded(
    batch: list[int],
    heads: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    **options: object,
) -> Tensor:
    """Every tensor, like the result, has the axes (*batch, heads, rows, columns)."""
    kv_heads = key.shape[-3]
    if is_jit_tracing() and (kv_heads == value.shape[-3] or 1 in (kv_heads, value.shape[-3])):
        kv_heads = _traced_broadcast([kv_heads, value.shape[-3]])
    elif not is_assured(kv_heads == value.shape[-3]):
        kv_heads = math.lcm(int(kv_heads), int(value.shape[-3]))
        key, value = (x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (key, value))
    axes = list(range(len(batch)))
    order = axes
    if mask is not None and len(batch) > 1 and is_jit_tracing():
        # An axis that has size 1 in the example may be longer in a later call.
        mask = mask.expand(*batch, *mask.shape[-3:]).flatten(0, -4)
    elif mask is not None and len(batch) > 1:
        # Row b reads mask[b // (B // Bm)], so the axes that the mask spans go first.
        mask = unexpanded(mask)  # which flattening would copy
        spanned = [axis for axis in axes if not is_known(mask.shape[axis] == 1)]
        order = spanned + [axis for axis in axes if axis not in spanned]
        mask = mask.flatten(0, -4)

    def folded(tensor: Tensor, heads: int) -> Tensor:
        shape = (*batch, heads, *tensor.shape[-2:])
        if is_jit_tracing() or not are_known_equal(tensor.shape, shape):
            tensor = tensor.expand(shape)
        return tensor if len(batch) == 1 else tensor.movedim(order, axes).flatten(0, -4)

    query, key, value = folded(query, heads), folded(key, kv_heads), folded(value, kv_heads)
    request = heads_first_request(query, key, value, mask, **options)
    out = cast(Tensor, attend(request))
    if len(batch) > 1:
        out = out.reshape(*[batch[axis] for axis in order], *out.shape[1:]).movedim(axes, order)
    return out
