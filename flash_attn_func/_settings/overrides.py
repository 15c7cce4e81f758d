"""Attributes of torch's, wrapped for as long as a block in any thread needs that.

Another library may patch the same attribute meanwhile, so we take off only a wrapper of ours that
is still on top. One that stays beneath such a patch does nothing outside a block.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence

from .._torch_internals.interception import Override

_INHERITED = object()
_BENEATH = "_flash_attn_func_beneath"  # on a wrapper: its id, and what it hides


class Overrides:
    def __init__(
        self, overrides: Sequence[Override], more: Callable[[], list[Override]] = list
    ) -> None:
        """`more` gives those that have become needed since it was last asked."""
        self._overrides, self._more = list(overrides), more
        self._lock = threading.RLock()
        self._threads: dict[object, int] = {}  # by holder
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_other_threads)

    def hold(self, holder: object) -> None:
        with self._lock:
            self._threads[holder] = threading.get_ident()
            self.catch_up()

    def is_held(self) -> bool:
        return bool(self._threads)

    def catch_up(self) -> None:
        with self._lock:
            self._overrides += self._more()
            for owner, name, wrap in self._overrides if self._threads else ():
                present = vars(owner).get(name, _INHERITED)
                if not _is_ours(present):
                    wrapper = wrap(getattr(owner, name))
                    setattr(wrapper, _BENEATH, (id(wrapper), present))
                    setattr(owner, name, wrapper)

    def release(self, holder: object) -> None:
        """If this or `hold` is interrupted, calling it again finishes the job."""
        with self._lock:
            self._threads.pop(holder, None)
            if self._threads:
                return
            for owner, name, _ in self._overrides:
                if _is_ours(present := vars(owner).get(name)):
                    if (hidden := getattr(present, _BENEATH)[1]) is _INHERITED:
                        delattr(owner, name)
                    else:
                        setattr(owner, name, hidden)

    def _forget_other_threads(self) -> None:
        self._lock, survivor = threading.RLock(), threading.get_ident()
        self._threads = {x: thread for x, thread in self._threads.items() if thread == survivor}
        self.release(None)


def _is_ours(value: object) -> bool:
    """`functools.wraps` copies the attribute to another library's wrapper, which has another id."""
    return getattr(value, _BENEATH, (None,))[0] == id(value)
