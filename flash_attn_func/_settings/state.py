"""Each thread's settings, and the one way in which they reach a checkpoint's rerun.

While a block is open, any code that autograd keeps for later is wrapped to run with the settings
of that moment. A backward pass itself starts from the defaults. So a rerun sees what its first run
saw, in whichever thread and inside or outside whichever block the backward pass happens.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._torch_internals.interception import Override, deferred_code_overrides
from . import overrides

Result = TypeVar("Result")


class Interception(NamedTuple):
    """What must be in place for calls of torch's own functions to reach us."""

    mode: type[TorchFunctionMode]
    overrides: tuple[Override, ...]


class Settings(NamedTuple):
    backend: str | None = None  # set by use_backend
    sdpa: Interception | None = None  # set by replace_sdpa
    layers: Interception | None = None  # set by exact_derivatives; the mode of `sdpa` does as much


Change = Callable[[Settings], Settings]  # from the settings around a block to those inside it
_DEFAULTS = Settings()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.settings = _DEFAULTS
        self.entries: tuple[Entry, ...] = ()  # outermost first


this_thread = _ThreadState()


class Entry:
    """One stay in a block. `close` may be repeated, and undoes as much as `open` got done."""

    def __init__(self, change: Change, block: object = None) -> None:
        self.change, self.block = change, block
        self._modes: list[TorchFunctionMode] = []

    def open(self) -> None:
        own = self.change(_DEFAULTS)
        interception = own.layers if own.sdpa is None else own.sdpa
        if not is_dynamo_compiling():  # a compiled graph records its settings
            own_overrides = () if interception is None else interception.overrides
            overrides.hold(self, _carrying_overrides() + own_overrides)
        this_thread.entries = (*this_thread.entries, self)
        this_thread.settings = self.change(this_thread.settings)
        if interception is not None:
            mode = interception.mode()
            mode.__enter__()
            self._modes.append(mode)

    def close(self) -> None:
        # Generators can leave their blocks in any order.
        entries = tuple([entry for entry in this_thread.entries if entry is not self])
        settings = _DEFAULTS
        for entry in entries:
            settings = entry.change(settings)
        this_thread.entries, this_thread.settings = entries, settings
        if self._modes:
            self._modes.pop().__exit__(None, None, None)
        if not is_dynamo_compiling():
            overrides.release(self)


def run_with(
    change: Change, function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    entry = Entry(change)
    try:
        try:
            entry.open()
            return function(*args, **kwargs)
        finally:
            entry.close()
    except BaseException:  # a KeyboardInterrupt may have cut that `close` short
        entry.close()
        raise


def run_on(backend: str | None, function: Callable[..., Result], /, *args: Any) -> Result:
    """Force a back end for one attention call, inside which no checkpoint can begin."""
    outer = this_thread.settings
    try:
        this_thread.settings = outer._replace(backend=backend)
        return function(*args)
    finally:
        this_thread.settings = outer


def _with_present_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    settings = this_thread.settings
    return function if settings == _DEFAULTS else partial(run_with, lambda _: settings, function)


def _with_default_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(run_with, lambda _: _DEFAULTS, function)


@cache
def _carrying_overrides() -> tuple[Override, ...]:
    return deferred_code_overrides(_with_present_settings, _with_default_settings)
