"""`patch_flash_attn`: points an installed flash-attn's functions at ours."""

from __future__ import annotations

import importlib
import sys
import threading
from typing import Any

from .._backends.vendor.flash_attn_2 import patched_functions

# Modules of the same name in both packages.
_MODULES = ("flash_attn_interface", "bert_padding", "layers.rotary")

_lock = threading.Lock()


class FlashAttnPatch:
    """What `patch_flash_attn` returns. A `with` block restores the state from before that call."""

    def __init__(self, was_patched: bool) -> None:
        self._was_patched = was_patched

    def remove(self) -> None:
        """Give flash-attn its own functions back. Does nothing if it has them."""
        with _lock:
            _rebind([(ours, theirs) for theirs, ours in patched_functions])
            patched_functions.clear()

    def __enter__(self) -> FlashAttnPatch:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._was_patched:
            self.remove()


def patch_flash_attn() -> FlashAttnPatch:
    """Replace flash-attn's attention, padding and rotary functions with ours, process-wide.

    Call it before importing code that says `from flash_attn import ...`, since that code keeps
    whatever it got. Calling it again changes nothing.
    """
    with _lock:
        was_patched = bool(patched_functions)
        if not was_patched:
            patched_functions.extend(_pairs())
            _rebind(patched_functions)
    return FlashAttnPatch(was_patched)


def _pairs() -> list[tuple[Any, Any]]:
    pairs = []
    for name in _MODULES:
        try:
            theirs = importlib.import_module(f"flash_attn.{name}")
        except (ImportError, OSError) as error:
            if name != _MODULES[0]:
                continue  # it lacks Triton or einops, so no other code can import it either
            raise ImportError(
                f"patch_flash_attn needs a flash-attn that can be imported, got {error!r}; "
                "without one, import from flash_attn_func in place of flash_attn"
            ) from error
        ours = importlib.import_module(f"flash_attn_func.{name}")
        pairs += [
            (getattr(theirs, f), getattr(ours, f)) for f in ours.__all__ if hasattr(theirs, f)
        ]
    return pairs


def _rebind(pairs: list[tuple[Any, Any]]) -> None:
    """flash-attn's modules import these functions from each other, so look in all of them."""
    replacements = {id(old): new for old, new in pairs}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "flash_attn" and module is not None:
            for attribute, value in list(vars(module).items()):
                if id(value) in replacements:
                    setattr(module, attribute, replacements[id(value)])
