"""Finds torch's private names, so that one which has moved costs only the feature that needs it.

On a release newer than any that we test, a name that is still there may mean something else. So it
is looked up as `proven`, or as a `shortcut` that we can do without. `private` alone suits a name
whose result is checked elsewhere, or whose change could only raise or cost time.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from math import prod
from threading import Thread
from typing import Any, NoReturn

import torch

NEWEST_TESTED = (2, 16)
IS_NEWER_THAN_TESTED = tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED


@dataclass(frozen=True)
class Missing:
    """Stands in for a name that this torch lacks. It is false, and raises when it is called."""

    path: str
    feature: str
    has_changed: bool = False

    def __bool__(self) -> bool:
        return False

    def __str__(self) -> str:
        if self.has_changed:
            return (
                f"{self.feature} needs {self.path}, which torch {torch.__version__} has changed. "
                f"Upgrade flash_attn_func, or use torch {'.'.join(map(str, NEWEST_TESTED))}."
            )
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


def proven(path: str, feature: str, proof: Callable[[Any], object], fallback: Any = None) -> Any:
    """Like `private`, but on a newer torch it counts as missing unless `proof` holds of it."""
    found = private(path, feature)
    if not isinstance(found, Missing):
        changed = disproof(path, feature, lambda: proof(found))
        if changed is None:
            return found
        found = changed
    return found if fallback is None else fallback


def disproof(path: str, feature: str, proof: Callable[[], object]) -> Missing | None:
    """A Missing if this is a newer torch, and `proof` is false or raises there.

    It runs in a new thread, which has none of the caller's modes, transforms or tracers.
    """
    if not IS_NEWER_THAN_TESTED:
        return None
    holds: list[bool] = []

    def attempt() -> None:
        with suppress(Exception):
            holds.append(bool(proof()))

    thread = Thread(target=attempt)  # an executor would refuse work after the main thread's end
    thread.start()
    thread.join()
    return None if any(holds) else Missing(path, feature, has_changed=True)


def sample(*shape: int) -> torch.Tensor:
    """Values for a proof, which must leave the random generator alone."""
    return torch.arange(prod(shape), dtype=torch.float64, device="cpu").square().sin().view(shape)


def first_missing(*found: object) -> Missing | None:
    return next((item for item in found if isinstance(item, Missing)), None)


def require(*found: object) -> None:
    missing = first_missing(*found)
    if missing is not None:
        missing()
