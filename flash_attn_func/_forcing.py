"""`use_backend`: the choice is read at the call and travels with it to every later pass."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ._backends.selection import NAMES


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


forced = _Forced()


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Make this thread's attention calls, and their derivatives, run on one back end.

    A pass that the back end cannot serve raises RuntimeError with the reason. Passes for which it
    has no kernel at all, such as a tangent on "flash_attn_2", are chosen automatically, as
    everything is when `name` is None. Also works as a decorator.
    """
    if name is not None and name not in NAMES:
        raise ValueError(f"name must be None or one of {NAMES}, got {name!r}")
    previous, forced.name = forced.name, name
    try:
        yield
    finally:
        forced.name = previous
