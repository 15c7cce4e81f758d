"""The functions that Dynamo must put in its graph whole. Importing this does not load Dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._core.kernels import uncompiled
from .._mods.callables import traced_recording
from .._settings import this_thread
from .._torch_internals.dynamo import never_a_frame_of_its_own

LEAVES: list[Callable[..., Any]] = []
MODS = ("score_mod", "mask_mod")


def by_name(
    parameters: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    given = {parameters[i]: value for i, value in enumerate(args[: len(parameters)])}
    given.update(kwargs)
    return given


def call_with_mods(
    dynamo_leaf: Callable[..., Any],
    route: Callable[..., Any],
    parameters: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """No graph can hold a callable, so Dynamo traces the recorder, and the leaf gets its log.

    Both must be in one trace: past a graph break, Dynamo would make the log's indices symbolic.
    """
    if not torch.compiler.is_dynamo_compiling():  # after a break; 2.6 would compile what this calls
        return uncompiled(route, args, kwargs)
    given = by_name(parameters, args, kwargs)
    recording = traced_recording(
        given.get("score_mod"), given.get("mask_mod"), given[parameters[0]]
    )
    if recording is None:
        return uncompiled(route, args, kwargs)
    first = parameters.index("score_mod")
    later = {name: x for name, x in given.items() if name in kwargs or name in parameters[first:]}
    others = {name: value for name, value in later.items() if name not in MODS}
    backend = this_thread.settings.backend
    return dynamo_leaf(*args[:first], backend=backend, recorded=tuple(recording), **others)


never_a_frame_of_its_own(call_with_mods)
