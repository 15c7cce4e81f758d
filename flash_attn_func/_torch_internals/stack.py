"""The Python frames that have led to a call. Every walk up the stack begins here."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames() -> Iterator[FrameType]:
    """Innermost first, from the function that goes through them."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    """A copy of one of torch's functions, from `with_globals`, has no module of its own."""
    return str(frame.f_globals.get("__name__", "torch"))


def frames_of(prefix: str) -> Iterator[FrameType]:
    return (frame for frame in frames() if module_of(frame).startswith(prefix))


def is_forward(frame: FrameType) -> bool:
    """Whether it may be that of a module's or a Function's `forward`."""
    return frame.f_code.co_name == "forward" and bool(frame.f_code.co_varnames)


def first_argument(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0])
