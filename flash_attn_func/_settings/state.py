"""Each thread's settings, and the one way in which they reach a checkpoint's rerun.

While a block is open, any code that autograd keeps for later is wrapped to run with the settings
of that moment. A backward pass itself starts from the defaults. So a rerun sees what its first run
saw, in whichever thread and inside or outside whichever block the backward pass happens.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from .._torch_internals.reruns import deferred_code_overrides, enclosing_checkpoints, keep_rerun
from .modes import OurMode, leave
from .overrides import Overrides

Result = TypeVar("Result")


class Settings(NamedTuple):
    """A mode's class stands for the block that enters it."""

    backend: str | None = None  # set by use_backend
    sdpa: type[OurMode] | None = None  # set by replace_sdpa
    layers: type[OurMode] | None = None  # by exact_derivatives; `sdpa` does as much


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
        self._modes: list[OurMode] = []

    def open(self) -> None:
        own = self.change(_DEFAULTS)
        if not is_dynamo_compiling() and own != _DEFAULTS:  # a compiled graph records its settings
            _carrying.hold(self)
        this_thread.entries = (*this_thread.entries, self)
        this_thread.settings = self.change(this_thread.settings)
        kind = own.layers if own.sdpa is None else own.sdpa
        if kind is not None:
            self._modes.append(kind())
            if not is_dynamo_compiling():
                for overrides in kind.overrides:
                    overrides.hold(self)
            self._modes[-1].__enter__()

    def close(self, error: BaseException | None = None) -> None:
        if not is_dynamo_compiling():
            for mode in self._modes:
                leave(mode, error)
                for overrides in mode.overrides:
                    overrides.release(self)
            _carrying.release(self)
        elif self._modes:
            self._modes[-1].__exit__(None, None, None)
        self._modes = []
        # Generators can leave their blocks in any order.
        entries = tuple([entry for entry in this_thread.entries if entry is not self])
        settings = _DEFAULTS
        for entry in entries:
            settings = entry.change(settings)
        this_thread.settings, this_thread.entries = settings, entries


def run_with(
    change: Change, function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    entry = Entry(change)
    try:
        entry.open()
        result = function(*args, **kwargs)
        entry.close()
    except BaseException as error:
        try:
            entry.close(error)
        except BaseException:  # a KeyboardInterrupt has cut that short
            entry.close(error)
            raise
        raise
    return result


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
    if isinstance(function, partial) and function.func is run_with:
        return function
    return partial(run_with, lambda _: _DEFAULTS, function)


def shield_enclosing_checkpoints() -> None:
    """Call this before a block opens. Code that the block keeps for later may set off the rerun of
    a checkpoint around the block, which would then inherit the block's settings."""
    if not is_dynamo_compiling() and this_thread.settings == _DEFAULTS and torch.is_grad_enabled():
        for frame in enclosing_checkpoints():
            keep_rerun(_with_default_settings, frame)


_carrying = Overrides(deferred_code_overrides(_with_present_settings, _with_default_settings))
