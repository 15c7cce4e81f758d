"""Sees whether `torch.onnx.export` is running, without importing it."""

from __future__ import annotations

import sys
import traceback

import torch

_DYNAMO_EXPORTER = "torch.onnx._internal.exporter._core"


def is_exporting_to_onnx() -> bool:
    """False while Dynamo reads the code. The exporter then traces Dynamo's graph once more."""
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    if torch.onnx.is_in_onnx_export():
        return True
    # In older releases, such as 2.6, only the TorchScript exporter sets that flag.
    return _DYNAMO_EXPORTER in sys.modules and any(
        frame.f_globals.get("__name__") == _DYNAMO_EXPORTER
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
