"""Tells the user, once for each cause, that attention has gone round us."""

from __future__ import annotations

import inspect
import warnings

import torch

_LIBRARIES = ("flash_attn_func", "torch", "transformers")

warned: set[str] = set()


def warn_of_bypass(message: str) -> None:
    """Compiled code warns while it is traced, and its graph stays whole."""
    if torch.compiler.is_dynamo_compiling():
        from .trace_time import run_while_tracing

        run_while_tracing(_warn_once, message)
    else:
        _warn_once(message)


def _warn_once(message: str) -> None:
    if message not in warned:
        warnings.warn(message, stacklevel=_level_of_user_code())
        warned.add(message)


def _level_of_user_code() -> int:
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        level, frame = level + 1, frame.f_back
    return level
