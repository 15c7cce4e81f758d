"""`use_backend`: the choice is read at the call and travels with it to every later pass."""

from __future__ import annotations

from .._backends.registry import NAMES
from .._settings.blocks import Block
from .._settings.state import Settings


class use_backend(Block):
    """Run this thread's attention calls on one back end.

    The choice holds for their derivatives and their reruns in a checkpoint too. A rerun from a hook
    on a built-in operation's `grad_fn` does not inherit it, and must open a block of its own.

    A pass that the back end cannot serve raises RuntimeError with the reason. Passes for which it
    has no kernel at all, such as a tangent on "flash_attn_2", are chosen automatically.

    Also works as a decorator. A generator or a coroutine has the choice for each of its steps.

    Args:
        name: A back end that `python -m flash_attn_func info` lists, or None for the automatic
            choice.

    Raises:
        ValueError: There is no back end of that name.

    Example:
        >>> from flash_attn_func import flash_attn_func
        >>> q = torch.randn(1, 16, 2, 8, requires_grad=True)
        >>> with use_backend("tiled"):
        ...     out = flash_attn_func(q, q, q)
        >>> out.sum().backward()  # on "tiled" too
    """

    def __init__(self, name: str | None) -> None:
        if name is not None and name not in NAMES:
            raise ValueError(f"name must be None or one of {NAMES}, got {name!r}")
        self._name = name

    def _changed(self, outer: Settings) -> Settings:
        return Settings(backend=self._name, sdpa=outer.sdpa, layers=outer.layers)
