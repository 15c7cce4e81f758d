"""Finds torch's private names, so that one which has moved costs only the feature that needs it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

import torch

NEWEST_TESTED = (2, 16)
# On such a release, a private name that is still there may have come to mean something else.
IS_NEWER_THAN_TESTED = tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED


@dataclass(frozen=True)
class Missing:
    """Stands in for a name that this torch lacks. It is false, and raises when it is called."""

    path: str
    feature: str

    def __bool__(self) -> bool:
        return False

    def __str__(self) -> str:
        return f"{self.feature} needs {self.path}, which torch {torch.__version__} lacks"

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(str(self))


# Every name asked for so far, with its stand-in if it is missing.
LOOKED_UP: dict[str, Missing | None] = {}


def private(path: str, feature: str, fallback: Any = None) -> Any:
    """What the dotted `path` names; else `fallback` if there is one, else a Missing."""
    try:
        found = reduce(getattr, path.split(".")[1:], torch)
    except AttributeError:
        LOOKED_UP[path] = missing = Missing(path, feature)
        return missing if fallback is None else fallback
    LOOKED_UP[path] = None
    return found


def shortcut(path: str, fallback: Any = None) -> Any:
    """Like `private`, for a name that buys only speed. It counts as missing on a newer torch."""
    feature = "a shorter call"
    if IS_NEWER_THAN_TESTED:
        return Missing(path, feature) if fallback is None else fallback
    return private(path, feature, fallback)


def first_missing(*found: object) -> Missing | None:
    return next((item for item in found if isinstance(item, Missing)), None)


def require(*found: object) -> None:
    missing = first_missing(*found)
    if missing is not None:
        missing()
