"""Checks of tensor values: an exception on the CPU, an assert without a sync on other devices."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._problem import Problem, present
from .._torch_internals import assert_on_device, version
from .schemas import LIBRARY

_last_checked: dict[str, object] = {}


def require(condition: Tensor, rule: str, describe: Callable[[], object]) -> None:
    """Fail with `rule` unless every element of `condition` holds."""
    if not condition.is_cpu:
        assert_on_device(condition.all(), rule)
    elif not condition.all():
        raise ValueError(f"{rule}, got {describe()}")


def _summary(values: Tensor) -> str:
    flat = values.squeeze(0)
    return str(flat.tolist() if flat.numel() <= 32 else flat)


def _checked_last_time(offsets: Tensor, side: str, *limits: int) -> bool:
    """Every layer of a model passes the same offsets, and a check costs a dozen kernel launches."""
    if offsets.is_inference():  # has no version counter
        return False
    view = offsets.storage_offset(), offsets.shape, offsets.stride()
    state = weakref.ref(offsets.untyped_storage()), version(offsets), view, limits
    repeated = _last_checked.get(side) == state
    _last_checked[side] = state
    return repeated


def _check_side(offsets: Tensor, tokens: int, longest: int, side: str) -> None:
    if not offsets.is_cpu and _checked_last_time(offsets, side, tokens, longest):
        return
    name = f"cu_seqlens_{side}"
    lengths = offsets.diff()
    ordered = (lengths >= 0).all(1) & (offsets[:, 0] == 0) & (offsets[:, -1] <= tokens)
    require(
        ordered,
        f"{name} must start at 0, never decrease and end within the {tokens} tokens of {side}",
        lambda: _summary(offsets),
    )
    require(
        lengths <= min(longest, tokens),
        f"max_seqlen_{side} must be at least the longest sequence in {name}",
        lambda: f"{longest} for a length of {int(lengths.max())}",
    )


def check_sequence_offsets(problem: Problem) -> None:
    layout, options = problem.layout, problem.options
    queries = present(layout.cu_seqlens_q), problem.q.shape[1], options.max_seqlen_q
    keys = present(layout.cu_seqlens_k), problem.k.shape[1], options.max_seqlen_k
    _check_side(*queries, "q")
    if queries[0] is not keys[0] or queries[1:] != keys[1:]:
        _check_side(*keys, "k")


def checked_indices(indices: Tensor, stop: int, name: str) -> Tensor:
    """A copy of `indices`, which must lie in [0, stop). Works under vmap and compile."""
    return torch.ops.flash_attn_func.checked_indices.default(indices, stop, name)


def _checked_indices_kernel(indices: Tensor, stop: int, name: str) -> Tensor:
    valid = (indices >= 0) & (indices < stop)
    require(valid, f"{name} must be at least 0 and below {stop}", lambda: int(indices[~valid][0]))
    return indices.clone(memory_format=torch.contiguous_format)


def _checked_indices_fake(indices: Tensor, stop: int, name: str) -> Tensor:
    return indices.new_empty(indices.shape)


def _checked_indices_vmap(_: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
    return checked_indices(*args), in_dims[0]


_CHECKED_INDICES = "flash_attn_func::checked_indices"
LIBRARY.define("checked_indices(Tensor indices, SymInt stop, str name) -> Tensor")
LIBRARY.impl("checked_indices", _checked_indices_kernel, "CompositeExplicitAutograd")
torch.library.register_fake(_CHECKED_INDICES, _checked_indices_fake, lib=LIBRARY)
torch.library.register_vmap(_CHECKED_INDICES, _checked_indices_vmap, lib=LIBRARY)
