"""Recognises DTensors without importing them."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .._torch_internals import beneath_transforms, is_transformed, transforms_active

DTENSOR_MODULE = "torch.distributed.tensor"  # slow to import, and loaded wherever a DTensor exists
_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, tuple})


def is_dtensor(value: object) -> bool:
    """Also true of a DTensor that torch.func has wrapped."""
    module = sys.modules.get(DTENSOR_MODULE)
    if module is None or not isinstance(value, torch.Tensor):
        return False
    if is_transformed(value):
        value, _ = beneath_transforms(value)
    return type(value) is not torch.Tensor and isinstance(value, module.DTensor)


def any_dtensor(values: tuple[Any, ...]) -> bool:
    if DTENSOR_MODULE not in sys.modules:
        return False
    if not transforms_active() and _PLAIN_TYPES.issuperset(map(type, values)):
        return False
    return any(map(is_dtensor, values))
