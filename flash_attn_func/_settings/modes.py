"""Puts our torch function modes on this thread's stack, or takes them off, for one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from .._torch_internals.interception import function_modes

Result = TypeVar("Result")


class OurMode(TorchFunctionMode):
    """A mode that has nothing to change inside our own functions, and would only slow them."""


def run_inside(
    mode: TorchFunctionMode, function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """Unlike a `with` block, this survives a KeyboardInterrupt in `__enter__` or `__exit__`."""
    try:
        with mode:
            return function(*args, **kwargs)
    except BaseException:
        if function_modes()[-1:] == [mode]:
            mode.__exit__(None, None, None)
        raise


def run_outside(
    kind: type[TorchFunctionMode], function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """With any modes of this kind that are innermost left for the time being."""
    modes = function_modes()
    if not modes or not isinstance(modes[-1], kind):
        return function(*args, **kwargs)
    try:
        modes[-1].__exit__(None, None, None)
        return run_outside(kind, function, *args, **kwargs)
    finally:
        if len(function_modes()) < len(modes):
            modes[-1].__enter__()
