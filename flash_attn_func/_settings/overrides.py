"""Attributes of torch's, replaced for as long as anyone in any thread holds them."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from .._torch_internals.interception import Override

_INHERITED = object()

_lock = threading.RLock()
_held: dict[object, Sequence[Override]] = {}
_originals: dict[Override, object] = {}


def hold(holder: object, overrides: Sequence[Override]) -> None:
    with _lock:
        _held[holder] = overrides
        for override in overrides:
            if override not in _originals:
                owner, name, wrap = override
                _originals[override] = vars(owner).get(name, _INHERITED)
                setattr(owner, name, wrap(getattr(owner, name)))


def release(holder: object) -> None:
    """If this or `hold` is interrupted, calling it again finishes the job."""
    with _lock:
        _held.pop(holder, None)
        for override, original in list(_originals.items()):
            if not any(override in overrides for overrides in _held.values()):
                owner, name, _ = override
                if original is not _INHERITED:
                    setattr(owner, name, original)
                elif name in vars(owner):
                    delattr(owner, name)
                del _originals[override]
