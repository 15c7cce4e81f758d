"""Calls on DTensors: each rank runs the plain function on its batch rows and heads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from .._interface.dropout import seeds_from
from .._interface.scalars import as_window
from .._interface.tensors import as_floats, as_integers
from .._problem import UNBOUNDED
from .._torch_internals import beneath_transforms
from .._torch_internals.context_parallel import may_have_reordered_tokens
from .axes import FLASH_FUNCTIONS, RESULTS, Axes, aligned, axes_table, bind, is_array_like
from .detection import is_dtensor
from .shard_plan import Plan, placements_of

_SDPA = "heads_first_attention"
_OPERANDS = ("q", "k", "v", "kv", "qkv", "query", "key", "value")
_FLOAT_OPTIONS = ("alibi_slopes", "sinks")
_INTEGER_OPTIONS = ("q_segment_ids", "kv_segment_ids", "q_offset")
_FLAGS_OF_ORDER = ("causal", "is_causal")
_OPTIONS_OF_ORDER = (
    *("alibi_slopes", "attn_mask", "mask", "q_segment_ids", "kv_segment_ids"),
    *("cu_seqlens", "cu_seqlens_q", "lower_right"),
)


def call_on_shards(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The result is a DTensor. Options that are plain tensors count as replicated."""
    if function.__name__ not in (*FLASH_FUNCTIONS, _SDPA):
        raise TypeError(
            f"{function.__name__} does not take DTensors; pass each rank's part, from to_local()"
        )
    arguments = bind(function, args, kwargs)
    for name in ("score_mod", "mask_mod"):
        if arguments.get(name) is not None:
            raise TypeError(
                f"{name} cannot be combined with DTensors, as it would see each rank's own b and "
                "h; pass each rank's part, from to_local(), and add its offsets in the function"
            )
    table = axes_table(function.__name__, arguments)
    plan = _plan(arguments, table)
    device = next(iter(arguments.values())).device
    tensors = {
        name: tensor
        for name, value in arguments.items()
        if isinstance(tensor := _as_tensor_if_cut(name, value, device), Tensor)
        and (name in table or is_dtensor(tensor))
    }
    axes = {name: aligned(table.get(name, ()), tensor.dim()) for name, tensor in tensors.items()}
    _check_cut_axes(plan, tensors, axes, arguments)
    if may_have_reordered_tokens():
        _refuse_unknown_order(plan, tensors, axes, arguments)

    for name, tensor in tensors.items():
        whole = tensor if is_dtensor(tensor) else plan.replicated(tensor.to(device))
        arguments[name] = plan.take(name, whole, axes[name])
    with seeds_from(plan.dropout_seeds):
        result = function(**arguments)

    def give(name: str, local: Tensor) -> Tensor:
        return plan.give(local, aligned(table[name], local.dim()))

    return give("out", result) if isinstance(result, Tensor) else tuple(map(give, RESULTS, result))


def _plan(arguments: dict[str, Any], table: dict[str, Axes]) -> Plan:
    for name, value in arguments.items():
        if name in _OPERANDS and not is_dtensor(value):
            other = next(other for other, value in arguments.items() if is_dtensor(value))
            raise TypeError(
                f"{name} must be a DTensor because {other} is one, got {type(value).__name__}"
            )
    name, q = next(iter(arguments.items()))
    beneath, _ = beneath_transforms(q)
    assert isinstance(beneath, DTensor)
    mesh = beneath.device_mesh
    if mesh.get_coordinate() is None:
        raise ValueError(f"{name} must be on a mesh that includes this rank, got {mesh}")
    return Plan.for_queries(name, q, aligned(table[name], q.dim()), mesh)


def _as_tensor_if_cut(name: str, value: Any, device: torch.device) -> Any:
    """Lists and arrays that have a value for each head or batch row must be cut like tensors."""
    if isinstance(value, Tensor) or value is None:
        return value
    if name in _FLOAT_OPTIONS:
        return as_floats(name, value, device, torch.float64)
    if name in _INTEGER_OPTIONS and is_array_like(value):
        return as_integers(name, value, device)
    return value


def _refuse_unknown_order(
    plan: Plan, tensors: dict[str, Tensor], axes: dict[str, Axes], arguments: dict[str, Any]
) -> None:
    needing = [name for name in _FLAGS_OF_ORDER if arguments.get(name)]
    needing += [name for name in _OPTIONS_OF_ORDER if arguments.get(name) is not None]
    if as_window(arguments.get("window_size"), causal=False) != (UNBOUNDED, UNBOUNDED):
        needing.append("window_size")
    for name in filter(tensors.__contains__, _OPERANDS):
        placements = placements_of(name, tensors[name], plan.mesh)
        sharded = {axes[name][p.dim] for p in placements if isinstance(p, Shard)}
        if needing and sharded & {"queries", "keys"}:
            raise ValueError(
                f"torch's context parallelism balances load by reordering, so the order of "
                f"{name}'s tokens cannot be known, and {needing[0]} depends on it. Call "
                "sequence_parallel_attn_func on each rank's slice, and name the layout"
            )


def _check_cut_axes(
    plan: Plan, tensors: dict[str, Tensor], axes: dict[str, Axes], arguments: dict[str, Any]
) -> None:
    """Sizes that do not fit may fit once they are cut, or fit on some ranks only. The function
    itself checks the axes that stay whole."""
    sdpa = "enable_gqa" in arguments

    def allowed(name: str, axis: str) -> list[int]:
        if axis != "kv_heads":
            must_be_full = name in _OPERANDS or (axis == "heads" and name in _FLOAT_OPTIONS)
            return [plan.q_sizes[axis]] if must_be_full and not sdpa else [plan.q_sizes[axis], 1]
        heads = plan.q_sizes["heads"]
        if sdpa and not arguments["enable_gqa"]:
            return [heads, 1]
        if name == "v" and "kv_heads" in axes["k"]:
            return [tensors["k"].shape[-2]]
        return [size for size in range(heads, 0, -1) if heads % size == 0]

    for name, tensor in tensors.items():
        for axis, size in zip(axes[name], tensor.shape, strict=True):
            if axis.removeprefix("kv_") in plan.cuts and size not in allowed(name, axis):
                raise ValueError(
                    f"the {axis} axis of {name} must have size "
                    f"{' or '.join(map(str, allowed(name, axis)))}, counting all ranks, "
                    f"got shape {tuple(tensor.shape)}"
                )
