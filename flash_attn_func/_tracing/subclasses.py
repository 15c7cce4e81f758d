"""Tensor subclasses see a public function as one call, as they see a function of torch's.

The core gets plain tensors. Were a subclass to see the operations inside an autograd.Function
instead, whatever it did to them would be missing from the derivatives.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import has_torch_function

from .._torch_internals import forward_mode_active, innermost, is_ordinary_type, transforms_active
from .._torch_internals.subclasses import overrides_functions, overrides_operators
from .._torch_internals.tracers import is_jit_tracing

_PLAIN_TYPES = frozenset({Tensor, Parameter, type(None), bool, int, float, tuple, FunctionType})


def is_plain_call(values: tuple[object, ...]) -> bool:
    """Whether no subclass, proxy, function mode, transform or trace has a part in an eager call."""
    if has_torch_function(values) or transforms_active() or forward_mode_active():
        return False
    return _PLAIN_TYPES.issuperset(map(type, values)) and not is_jit_tracing()


def subclassed(values: Iterable[object]) -> list[Tensor]:
    """The instances of subclasses among the values, also from beneath torch.func's wrappers."""
    traced = torch.compiler.is_dynamo_compiling()
    found = []
    for value in values:
        if isinstance(value, Tensor):
            tensor = value if traced else innermost(value)
            if not is_ordinary_type(tensor):
                found.append(tensor)
    return found


def overriding(values: Iterable[object]) -> list[Tensor]:
    """The values to whose `__torch_function__` torch would hand a call."""
    return [
        value
        for value in values
        if isinstance(value, Tensor) and not is_ordinary_type(value) and overrides_functions(value)
    ]


def is_causal_bias(mask: object) -> bool:
    """By its attributes, as importing the class would load Dynamo."""
    return isinstance(mask, Tensor) and not is_ordinary_type(mask) and hasattr(mask, "seq_len_kv")


def as_plain(value: Any) -> Any:
    """A differentiable alias without the subclass, unless its values need that."""
    if is_causal_bias(value):  # whose values are arbitrary
        raise TypeError(
            "attn_mask may be a CausalBias only in scaled_dot_product_attention; pass causal=True"
        )
    if any(not overrides_operators(tensor) for tensor in subclassed([value])):
        return Tensor.as_subclass(value, Tensor)
    return value
