"""Makes a public function one leaf to torch.fx and to Dynamo, and routes tensor subclasses."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from .._core.kernels import uncompiled
from .._distributed.detection import is_dtensor
from .._exact.alarm import warn_at_call
from .._mods.callables import Recording
from .._settings import OurMode, run_on, run_outside, this_thread
from .._torch_internals.interception import function_modes
from .._torch_internals.onnx_export import with_live_sizes
from .._torch_internals.tracers import is_jit_tracing
from .._tracing import dynamo_leaves
from .._tracing.dynamo_leaves import MODS, by_name, call_with_mods
from .._tracing.fx import record_if_proxied
from .._tracing.subclasses import as_plain, is_plain_call, overriding, subclassed

Function = TypeVar("Function", bound=Callable[..., Any])


def leaf(function: Function) -> Function:
    position = len(dynamo_leaves.LEAVES)
    parameters = tuple(inspect.signature(function).parameters)
    takes_mods = "score_mod" in parameters

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return route(args, kwargs)
        # Dynamo 2.6 cannot ask the type of a function that compiled code defines.
        given = by_name(parameters, args, kwargs)
        if overriders := overriding([x for name, x in given.items() if name not in MODS]):
            return handle_torch_function(public, overriders, *args, **kwargs)
        # Dynamo performs an import that it traces, so it need not be loaded any earlier.
        # The leaf must come from that import: Dynamo 2.6 classifies closure cells beforehand.
        from .._tracing.dynamo_registration import LEAVES

        if takes_mods and any(given.get(name) is not None for name in MODS):
            return call_with_mods(LEAVES[position], route, parameters, args, kwargs)
        # Reading the forced back end here makes Dynamo guard on it.
        return LEAVES[position](*args, backend=this_thread.settings.backend, **kwargs)

    def route(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Dynamo could not take the leaf, as for a subclass on torch 2.6. It would now compile each
        # frame of the core by itself, slowly and not always correctly.
        if is_dynamo_compiling():
            return uncompiled(route, args, kwargs)
        values = (*args, *kwargs.values())
        if is_plain_call(values):
            return function(*args, **kwargs)
        if overriders := overriding(values):
            return handle_torch_function(public, overriders, *args, **kwargs)
        node = record_if_proxied(public, args, kwargs, values)
        return _call_outside_modes(function, args, kwargs) if node is None else node

    def dynamo_leaf(*args: Any, backend: str | None, recorded: Any = None, **kwargs: Any) -> Any:
        if recorded is not None:
            kwargs["score_mod"] = Recording(*recorded)
        return run_on(backend, _call_outside_modes, function, args, kwargs)

    # nnScaler patches a leaf in the module that `__module__` names, where callers look it up.
    public.__module__ = "flash_attn_func"
    dynamo_leaf.__name__ = dynamo_leaf.__qualname__ = function.__name__
    dynamo_leaves.LEAVES.append(dynamo_leaf)
    return cast(Function, public)


def _call_outside_modes(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if is_dynamo_compiling():
        return uncompiled(_call_outside_modes, function, args, kwargs)
    if any(isinstance(mode, OurMode) for mode in function_modes()):
        return run_outside(OurMode, _call_on_plain_tensors, function, args, kwargs)
    if this_thread.settings.sdpa is None:  # whose mode is off while it calls us
        warn_at_call(args, kwargs)
    return _call_on_plain_tensors(function, args, kwargs)


def _call_on_plain_tensors(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if is_jit_tracing():
        args = tuple(map(with_live_sizes, args))
        kwargs = {name: with_live_sizes(value) for name, value in kwargs.items()}
    found = subclassed((*args, *kwargs.values()))
    if not found:
        return function(*args, **kwargs)
    args = tuple(map(as_plain, args))
    kwargs = {name: as_plain(value) for name, value in kwargs.items()}
    if any(map(is_dtensor, found)):
        from .._distributed.sharded import call_on_shards

        return call_on_shards(function, args, kwargs)
    return function(*args, **kwargs)
