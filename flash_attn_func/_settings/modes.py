"""Puts our torch function modes on this thread's stack, or takes them off, for one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from .._torch_internals.interception import SEES_MODES, finish_interrupted_dispatch, function_modes
from .overrides import Overrides

Result = TypeVar("Result")


class OurMode(TorchFunctionMode):
    """A mode that has nothing to change inside our own functions, and would only slow them."""

    overrides: tuple[Overrides, ...]  # what a block needs beside the mode


def run_inside(
    mode: TorchFunctionMode, function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """Unlike a `with` block, this survives a KeyboardInterrupt in `__enter__` or `__exit__`."""
    try:
        mode.__enter__()
        result = function(*args, **kwargs)
        leave(mode)
    except BaseException as error:
        leave(mode, error)
        raise
    return result


def leave(mode: TorchFunctionMode, error: BaseException | None = None) -> None:
    """Take this mode and no other off the stack, if it is there. `error` is what ends its stay."""
    if error is not None:
        finish_interrupted_dispatch(error)
    modes = function_modes() if SEES_MODES else [mode]
    if mode in modes:
        above = modes[modes.index(mode) + 1 :]
        for _ in range(len(above) + 1):
            mode.__exit__(None, None, None)  # pops whichever is on top
        for other in above:
            TorchFunctionMode.__enter__(other)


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
