"""How a block or a model reaches all this, in a process that has a process group.

A function mode sees the functional collectives. It sees no Function's `apply` and no method of a
process group, so those are overridden for as long as a block is open or a model runs.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from ..._settings import Overrides
from ..._torch_internals import transforms_active
from ..._torch_internals.collectives import (
    IN_PLACE_MODULE,
    MAKE_DUAL,
    OPERATOR_TYPES,
    collective_name,
    is_being_imported,
    process_groups,
)
from ..._torch_internals.interception import Override
from ..detection import DTENSOR_MODULE
from . import functional, in_place, nn_functions
from .tangents import refuse_tangents

__all__ = ["ACROSS_RANKS", "adapt", "call_across_ranks", "layer_result", "process_groups"]

_DETACH = Tensor.detach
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
        _refuse_if_unguarded(name, args, kwargs)
        return functional.call_collective(name, func, args, kwargs)
    if type(func) is FunctionType and func.__module__ == IN_PLACE_MODULE:
        _refuse_if_unguarded(func.__name__, args, kwargs)
    if _dtensors is None:
        return func(*args, **kwargs)
    if func is MAKE_DUAL:
        args = map(_dtensors.for_a_tangent, args)
    elif func is _DETACH:
        _dtensors.check_detach(args[0])
    return _revealed(func(*args, **kwargs))


def _refuse_if_unguarded(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """After a graph break, a compiled model has its mode but not the overrides."""
    if not ACROSS_RANKS.is_held():
        advice = "call the model inside `with exact_derivatives():`"
        refuse_tangents(f"{name} in a compiled model", [*args, *kwargs.values()], advice)


def layer_result(result: Any) -> Any:
    """What a mode returns for a layer that it has run itself."""
    if _dtensors is None:
        return result
    _dtensors.check_loss(result)
    return _revealed(result)


def _revealed(result: Any) -> Any:
    """Lets code see the DTensors in a result for what they are, though torch.func wraps them."""
    return _dtensors.reveal(result) if transforms_active() else result
