"""Sees whether `torch.onnx.export` is running in this thread, without importing it, and stands in
for operations that it lacks or gets wrong."""

from __future__ import annotations

import sys
from typing import TypeVar, cast

import torch
from torch import Tensor

from .lookup import private
from .stack import frames_of
from .tracers import is_jit_tracing

Value = TypeVar("Value")

_DYNAMO_EXPORTER = "torch.onnx._internal.exporter._core"
_ITS_FLAGS = "torch.onnx._internal.exporter._flags"
_tracing_state = private("torch._C._get_tracing_state", "constant sizes in an ONNX export")


def is_exporting_to_onnx() -> bool:
    """False while Dynamo reads the code. The exporter then traces Dynamo's graph once more."""
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    if torch.onnx.is_in_onnx_export():  # in any thread
        return any(frames_of("torch.onnx."))
    # In older releases, such as 2.6, only the TorchScript exporter sets that flag.
    is_unflagged = _DYNAMO_EXPORTER in sys.modules and _ITS_FLAGS not in sys.modules
    return is_unflagged and any(frames_of(_DYNAMO_EXPORTER))


def with_live_sizes(value: Value) -> Value:
    """After an `unflatten`, the TorchScript exporter takes every size for a constant. A slice that
    keeps everything, up to an end which that exporter cannot work out, makes it ask again."""
    if not (is_jit_tracing() and isinstance(value, Tensor) and _may_have_frozen_sizes()):
        return value
    end = value.new_full((1,), 2**31 - 1, dtype=torch.int64).sum()
    return cast(Value, value[(slice(end),) * value.dim()]) if value.dim() else value


def _may_have_frozen_sizes() -> bool:
    """No other export should lose its constant sizes, which some operators need."""
    given = (frame.f_locals.get("dynamic_axes") or {} for frame in frames_of("torch.onnx"))
    if not any(any(axes.values()) for axes in given):
        return False
    return not _tracing_state or _tracing_state().graph().findNode("aten::unflatten") is not None


def count_reached(edges: Tensor, values: Tensor) -> Tensor:
    """How many of the sorted edges lie at or before each value, along the last axis."""
    if is_exporting_to_onnx():  # which has no search
        return (values.unsqueeze(-1) >= edges.unsqueeze(-2)).long().sum(-1)
    return torch.searchsorted(edges, values, right=True)


def lengths_of(offsets: Tensor) -> Tensor:
    """Not `diff`, which the TorchScript exporter lacks."""
    return offsets[1:] - offsets[:-1]
