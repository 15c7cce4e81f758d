"""Makes a public function one leaf to torch.fx and to Dynamo, and routes tensor subclasses."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.overrides import handle_torch_function

from .._core.kernels import uncompiled
from .._distributed.detection import any_dtensor
from .._exact.alarm import warn_at_call
from .._mods.callables import Recording, traced_recording
from .._settings import OurMode, run_on, run_outside, this_thread
from .._torch_internals.dynamo import never_a_frame_of_its_own
from .._torch_internals.interception import function_modes
from .._torch_internals.onnx_export import with_live_sizes
from .._torch_internals.tracers import is_jit_tracing
from .._tracing import dynamo_leaves
from .._tracing.fx import record_if_proxied
from .._tracing.subclasses import as_plain, overriding, subclassed

Function = TypeVar("Function", bound=Callable[..., Any])
_MODS = ("score_mod", "mask_mod")


def _by_name(
    parameters: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    given = {parameters[i]: value for i, value in enumerate(args[: len(parameters)])}
    given.update(kwargs)
    return given


def _call_with_mods(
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
    given = _by_name(parameters, args, kwargs)
    recording = traced_recording(
        given.get("score_mod"), given.get("mask_mod"), given[parameters[0]]
    )
    if recording is None:
        return uncompiled(route, args, kwargs)
    first = parameters.index("score_mod")
    later = {name: x for name, x in given.items() if name in kwargs or name in parameters[first:]}
    others = {name: value for name, value in later.items() if name not in _MODS}
    backend = this_thread.settings.backend
    return dynamo_leaf(*args[:first], backend=backend, recorded=tuple(recording), **others)


never_a_frame_of_its_own(_call_with_mods)


def leaf(function: Function) -> Function:
    position = len(dynamo_leaves.LEAVES)
    parameters = tuple(inspect.signature(function).parameters)
    takes_mods = "score_mod" in parameters

    def route(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Dynamo could not take the leaf, as for a subclass on torch 2.6. It would now compile each
        # frame of the core by itself, slowly and not always correctly.
        if torch.compiler.is_dynamo_compiling():
            return uncompiled(route, args, kwargs)
        if (modes := function_modes()) and any(isinstance(mode, OurMode) for mode in modes):
            return run_outside(OurMode, unwrap, args, kwargs)
        if this_thread.settings.sdpa is None:  # whose mode is off while it calls us
            warn_at_call(args, kwargs)
        return unwrap(args, kwargs)

    def unwrap(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_jit_tracing():
            args = tuple(map(with_live_sizes, args))
            kwargs = {name: with_live_sizes(value) for name, value in kwargs.items()}
        values = (*args, *kwargs.values())
        if not subclassed(values):
            return function(*args, **kwargs)
        args = tuple(map(as_plain, args))
        kwargs = {name: as_plain(value) for name, value in kwargs.items()}
        if any_dtensor(values):
            from .._distributed.sharded import call_on_shards

            return call_on_shards(function, args, kwargs)
        return function(*args, **kwargs)

    def dynamo_leaf(*args: Any, backend: str | None, recorded: Any = None, **kwargs: Any) -> Any:
        if recorded is not None:
            kwargs["score_mod"] = Recording(*recorded)
        return run_on(backend, route, args, kwargs)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        values, is_traced = (*args, *kwargs.values()), torch.compiler.is_dynamo_compiling()
        if is_traced:  # Dynamo 2.6 cannot ask the type of a function that compiled code defines
            given = _by_name(parameters, args, kwargs)
            values = tuple(value for name, value in given.items() if name not in _MODS)
        if overriders := overriding(values):
            return handle_torch_function(public, overriders, *args, **kwargs)
        if is_traced:
            # Dynamo performs an import that it traces, so it need not be loaded any earlier.
            # The leaf must come from that import: Dynamo 2.6 classifies closure cells beforehand.
            from .._tracing.dynamo_registration import LEAVES

            if takes_mods and any(given.get(name) is not None for name in _MODS):
                return _call_with_mods(LEAVES[position], route, parameters, args, kwargs)
            # Reading the forced back end here makes Dynamo guard on it.
            return LEAVES[position](*args, backend=this_thread.settings.backend, **kwargs)
        node = record_if_proxied(public, args, kwargs, values)
        return route(args, kwargs) if node is None else node

    # nnScaler patches a leaf in the module that `__module__` names, where callers look it up.
    public.__module__ = "flash_attn_func"
    dynamo_leaf.__name__ = dynamo_leaf.__qualname__ = function.__name__
    dynamo_leaves.LEAVES.append(dynamo_leaf)
    return cast(Function, public)
