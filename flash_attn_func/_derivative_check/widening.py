"""Runs any code in float64, where differences are accurate, whatever it casts to."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._settings import OurMode

_WIDER = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64),
    torch.complex64: torch.complex128,
}
_CASTS = ("float", "half", "bfloat16")
_NARROW_TYPES = re.compile("(Float|Half|BFloat16)Tensor")
_AS_THEY_ARE = ("__get__", "__set__", "view")  # attributes, and a reinterpretation of bits


def widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    if type(value) in (list, tuple):
        return type(value)(map(widened, value))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class InFloat64(OurMode):
    def __init__(self, watch: Callable[[Tensor], None]) -> None:
        """`watch` is shown each tensor that a call is given directly."""
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                self._watch(value)
        if name in _AS_THEY_ARE:
            return func(*args, **kwargs)
        if name in _CASTS or (name == "type" and _NARROW_TYPES.search(str(args[1:]))):
            return args[0].double()
        args, named = widened(args), {key: widened(value) for key, value in kwargs.items()}
        if func is F.embedding:  # whose padding row gets no gradient, and is meant not to
            named["padding_idx"] = None
        if func is F.dropout:  # whose mask depends on the layout, which a transform may change
            args = args[0].contiguous(), *args[1:]
        return widened(func(*args, **named))
