"""Sees whether `torch.onnx.export` is running in this thread, without importing it, and stands in
for two operations that it lacks."""

from __future__ import annotations

import sys
import traceback

import torch
from torch import Tensor

_DYNAMO_EXPORTER = "torch.onnx._internal.exporter._core"
_ITS_FLAGS = "torch.onnx._internal.exporter._flags"


def is_exporting_to_onnx() -> bool:
    """False while Dynamo reads the code. The exporter then traces Dynamo's graph once more."""
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    if torch.onnx.is_in_onnx_export():  # in any thread
        return _is_called_from("torch.onnx.")
    # In older releases, such as 2.6, only the TorchScript exporter sets that flag.
    is_unflagged = _DYNAMO_EXPORTER in sys.modules and _ITS_FLAGS not in sys.modules
    return is_unflagged and _is_called_from(_DYNAMO_EXPORTER)


def count_reached(edges: Tensor, values: Tensor) -> Tensor:
    """How many of the sorted edges lie at or before each value, along the last axis."""
    if is_exporting_to_onnx():  # which has no search
        return (values.unsqueeze(-1) >= edges.unsqueeze(-2)).long().sum(-1)
    return torch.searchsorted(edges, values, right=True)


def lengths_of(offsets: Tensor) -> Tensor:
    """Not `diff`, which the TorchScript exporter lacks."""
    return offsets[1:] - offsets[:-1]


def _is_called_from(prefix: str) -> bool:
    return any(
        str(frame.f_globals.get("__name__")).startswith(prefix)
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
