"""`use_backend`: the choice is read at the call and travels with it to every later pass."""

from __future__ import annotations

import threading
from contextlib import ContextDecorator

from .._backends.selection import NAMES


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.outer: tuple[str | None, ...] = ()  # what the enclosing blocks forced


forced = _Forced()


class use_backend(ContextDecorator):
    """Make this thread's attention calls, and their derivatives, run on one back end.

    A pass that the back end cannot serve raises RuntimeError with the reason. Passes for which it
    has no kernel at all, such as a tangent on "flash_attn_2", are chosen automatically, as
    everything is when `name` is None. Also works as a decorator.
    """

    def __init__(self, name: str | None) -> None:
        if name is not None and name not in NAMES:
            raise ValueError(f"name must be None or one of {NAMES}, got {name!r}")
        self._name = name

    def __enter__(self) -> None:
        forced.outer, forced.name = (*forced.outer, forced.name), self._name

    def __exit__(self, *error: object) -> None:
        forced.outer, forced.name = forced.outer[:-1], forced.outer[-1]
