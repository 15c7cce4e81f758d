"""Tensor subclasses see a public function as one call, as they see a function of torch's.

The core gets plain tensors. Were a subclass to see the operations inside an autograd.Function
instead, whatever it did to them would be missing from the derivatives.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import beneath_transforms, is_ordinary_type, is_transformed
from .._torch_internals.subclasses import overrides_functions, overrides_operators


def subclassed(values: Iterable[object]) -> list[Tensor]:
    """The instances of subclasses among the values, also from beneath torch.func's wrappers."""
    traced = torch.compiler.is_dynamo_compiling()
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if not traced and is_transformed(value):
                value, _ = beneath_transforms(value)
            if not is_ordinary_type(value):
                found.append(value)
    return found


def overriding(values: Iterable[object]) -> list[Tensor]:
    """The values to whose `__torch_function__` torch would hand a call."""
    return [
        value
        for value in values
        if isinstance(value, Tensor) and not is_ordinary_type(value) and overrides_functions(value)
    ]


def as_plain(value: Any) -> Any:
    """A differentiable alias without the subclass, unless its values need that."""
    if any(not overrides_operators(tensor) for tensor in subclassed([value])):
        return Tensor.as_subclass(value, Tensor)
    return value
