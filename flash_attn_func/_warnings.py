"""Warnings that come once for each cause, and point at the user's own line."""

from __future__ import annotations

import inspect
import warnings

_LIBRARIES = ("flash_attn_func", "torch", "transformers")

warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in warned:
        warnings.warn(message, stacklevel=_level_of_user_code())
        warned.add(message)


def _level_of_user_code() -> int:
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        level, frame = level + 1, frame.f_back
    return level
