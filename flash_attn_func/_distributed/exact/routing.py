"""How a block or a model reaches all this, in a process that has a process group.

A function mode sees the functional collectives. It sees no Function's `apply` and no method of a
process group, so those are overridden for as long as a block is open or a model runs.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..._settings import Overrides
from ..._torch_internals import transforms_active
from ..._torch_internals.collectives import (
    MAKE_DUAL,
    OPERATOR_TYPES,
    collective_name,
    is_being_imported,
    process_groups,
)
from ..._torch_internals.interception import Override
from ..detection import DTENSOR_MODULE
from . import functional, in_place, nn_functions

__all__ = ["ACROSS_RANKS", "adapt", "call_across_ranks", "process_groups", "revealed"]

_dtensors: Any = None  # our module for them, once they can exist


def _for_dtensors(_: object) -> list[Override]:
    global _dtensors
    from . import conversions

    _dtensors = conversions
    return conversions.overrides()


# By module: what to override once it has been imported. We import none of them.
_waiting: dict[str, Callable[[Any], list[Override]]] = {
    "torch.distributed": in_place.overrides,
    "torch.distributed._functional_collectives": functional.overrides,
    "torch.distributed.nn.functional": nn_functions.overrides,
    DTENSOR_MODULE: _for_dtensors,
}
_imported = sys.modules.keys()


def adapt(module: str, overrides: Callable[[Any], list[Override]]) -> None:
    _waiting[module] = overrides


def _newly_needed() -> list[Override]:
    if not process_groups or _imported.isdisjoint(_waiting):
        return []
    ready = [x for x in _waiting if x in _imported and not is_being_imported(sys.modules[x])]
    return [override for name in ready for override in _waiting.pop(name)(sys.modules[name])]


ACROSS_RANKS = Overrides([], _newly_needed)


def call_across_ranks(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any call of torch's that a mode has nothing else to do with."""
    if not _imported.isdisjoint(_waiting):  # a block may be older than the group or the import
        ACROSS_RANKS.catch_up()
    if type(func) in OPERATOR_TYPES and (name := collective_name(func)) is not None:
        return functional.call_collective(name, func, args, kwargs)
    if func is MAKE_DUAL and _dtensors is not None:
        args = map(_dtensors.for_a_tangent, args)
    return revealed(func(*args, **kwargs))


def revealed(result: Any) -> Any:
    """Lets code see the DTensors in a result for what they are, though torch.func wraps them."""
    return _dtensors.reveal(result) if _dtensors is not None and transforms_active() else result
