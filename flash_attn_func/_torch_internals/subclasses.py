"""What a tensor subclass overrides, and whether torch would heed that now."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Parameter

from .lookup import proven, sample


def _is_off_in_the_default_handler(is_heeded: Callable[[], bool]) -> bool:
    class Subclass(Tensor):
        pass

    inside = Subclass.__torch_function__(lambda _: is_heeded(), (), (sample(1),))
    return is_heeded() and not inside


_subclasses_are_heeded = proven(
    "torch._C._is_torch_function_enabled",
    "attention on a subclass with a __torch_function__",
    _is_off_in_the_default_handler,
)


def overrides_functions(tensor: Tensor) -> bool:
    """Whether torch would call its `__torch_function__`, which the default one turns off inside."""
    return _has_function_handler(type(tensor)) and bool(_subclasses_are_heeded())


def overrides_nothing(tensor: Tensor) -> bool:
    """Whether any operation on it gives a plain tensor, as on most subclasses of Parameter."""
    return not (_has_function_handler(type(tensor)) or overrides_operators(tensor))


def _has_function_handler(kind: type[Tensor]) -> bool:
    return kind is not Tensor and kind.__torch_function__ is not Parameter.__torch_function__


def overrides_operators(tensor: Tensor) -> bool:
    """Whether it has a `__torch_dispatch__`, so that its memory need not hold its values."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_awaited(tensor: Tensor) -> bool:
    """torch's result of a collective waits for its values, and then runs any operator unchanged."""
    kind = type(tensor)
    return kind.__name__ == "AsyncCollectiveTensor" and kind.__module__.startswith("torch.")
