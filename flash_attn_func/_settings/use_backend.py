"""`use_backend`: the choice is read at the call and travels with it to every later pass."""

from __future__ import annotations

from .._backends.registry import NAMES
from .blocks import Block
from .state import Settings


class use_backend(Block):
    """Make this thread's attention calls, their derivatives and their reruns in a checkpoint run
    on one back end.

    A pass that the back end cannot serve raises RuntimeError with the reason. Passes for which it
    has no kernel at all, such as a tangent on "flash_attn_2", are chosen automatically, as
    everything is when `name` is None. Also works as a decorator.
    """

    def __init__(self, name: str | None) -> None:
        if name is not None and name not in NAMES:
            raise ValueError(f"name must be None or one of {NAMES}, got {name!r}")
        self._name = name

    def _changed(self, outer: Settings) -> Settings:
        return Settings(backend=self._name, sdpa=outer.sdpa)
