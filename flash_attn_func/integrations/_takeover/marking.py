"""Gives exact layers to a model whose owner only chose an attention implementation.

Such a model should behave as ever when it is copied, exported or taken apart, which attributes that
hide its methods cannot promise. So its modules get a mark, and their classes look for that.
torch's own classes are left alone, and only the call of each of its norms is hidden.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from ..._torch_internals.modules import CALL
from .attachment import attach, reasons_of
from .entering import for_class

_MARK = "_has_exact_layers"
_ORIGINAL = "_call_without_exact_layers"


class Mark:
    """An attribute of a module, for which `prepare` makes its class look. So does unpickling it."""

    def __init__(self, prepare: Callable[[Any], None], kind: type[nn.Module]) -> None:
        self._recipe = prepare, kind
        prepare(kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, self._recipe


def _wrap_call(kind: type[nn.Module]) -> None:
    if _MARK not in vars(kind):
        method = getattr(kind, CALL)
        method = getattr(method, _ORIGINAL, method)  # a base class may be prepared already
        setattr(kind, _MARK, None)
        setattr(kind, CALL, for_class(kind, method, _MARK))
        setattr(getattr(kind, CALL), _ORIGINAL, method)


_Mark = partial(Mark, _wrap_call)  # pickles may hold this name


def set_marks(model: nn.Module, is_marked: bool) -> None:
    for module in model.modules():
        kind = type(module)
        is_torchs = kind.__module__.startswith("torch.")
        if is_torchs and "Norm" in kind.__name__:
            others = reasons_of(module) - {"func_attention"}
            attach(module, others | {"func_attention"} if is_marked else others)
        elif is_marked and not is_torchs:
            vars(module)[_MARK] = _Mark(kind)
        else:
            vars(module).pop(_MARK, None)
