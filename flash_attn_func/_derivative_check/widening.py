"""Runs any code in float64, where differences are accurate, whatever it casts to."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._settings import OurMode

_WIDER = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64),
    torch.complex64: torch.complex128,
}
_CASTS = {"float": Tensor.double, "half": Tensor.double, "bfloat16": Tensor.double}
_AS_THEY_ARE = ("__get__", "__set__", "view")  # attributes, and a reinterpretation of bits


def widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    if type(value) in (list, tuple):
        return type(value)(map(widened, value))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class InFloat64(OurMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _AS_THEY_ARE:
            return func(*args, **(kwargs or {}))
        named = {key: widened(value) for key, value in (kwargs or {}).items()}
        if func is F.embedding:  # whose padding row gets no gradient, and is meant not to
            named["padding_idx"] = None
        return widened(_CASTS.get(name, func)(*widened(args), **named))
