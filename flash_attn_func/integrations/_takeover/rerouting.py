"""Sends torch's `flex_attention` and `varlen_attn` to ours, however they were imported.

They are plain Python functions, which a mode never sees, and a caller may hold them under any name.
So while a mode that replaces SDPA exists, each has other code. That calls ours if such a mode is on
in this thread, and otherwise a copy of the function as it was.
"""

from __future__ import annotations

import importlib
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._compat.bypass import warn_of_bypass
from ..._compat.flex.attention import flex_attention
from ..._compat.sdpa.subclasses import warn_of_nested
from ..._compat.torch_varlen import varlen_attn, varlen_attn_out
from ..._core.kernels import uncompiled
from ..._interface.scalars import describe
from ..._mods.callables import is_refusal
from ..._torch_internals import forward_mode_active, transforms_active
from ..._torch_internals.dynamo import count_as_compiled, never_a_frame_of_its_own
from ..._torch_internals.interception import function_modes

_OURS: dict[str, Callable[..., Any]] = {
    "flex_attention.flex_attention": flex_attention,
    "varlen.varlen_attn": varlen_attn,
    "varlen.varlen_attn_out": varlen_attn_out,
}
# It keeps the function's own parameters, since Dynamo remembers those, and runs in torch's globals.
_SOURCE = """
def {name}({parameters}):
    from {module} import route
    return route({path!r}, {{{arguments}}})
"""
_theirs: dict[str, Callable[..., Any]] = {}
_unknown: dict[str, dict[str, Any]] = {}  # the parameters that ours lacks, with their defaults
_holders: set[object] = set()
_lock = threading.RLock()


class Rerouting:
    """A base of the modes that want these calls."""

    def is_on(self) -> bool:
        raise NotImplementedError

    def reroute(self) -> None:
        """From now until this mode is freed."""
        if not is_dynamo_compiling():
            return _hold(weakref.ref(self, _release))
        from ..._torch_internals.trace_time import run_while_tracing

        # The graph is valid only with this code, and nothing tells when it has run its last.
        return run_while_tracing(_hold, "a compiled graph")


def route(path: str, arguments: dict[str, Any]) -> Any:
    modes = [mode for mode in function_modes() if isinstance(mode, Rerouting) and mode.is_on()]
    if not modes:
        return _theirs[path](**arguments)
    if isinstance(arguments["query"], Tensor) and arguments["query"].is_nested:
        warn_of_nested()  # which flex_attention took in torch 2.6
        return _theirs[path](**arguments)
    for name, default in _unknown[path].items():
        if (value := arguments[name]) is not default:
            raise NotImplementedError(
                f"replace_sdpa cannot compute the argument {name} of torch.nn.attention.{path}, "
                f"got {describe(value)}"
            )
    known = {name: value for name, value in arguments.items() if name not in _unknown[path]}
    if is_dynamo_compiling():
        return _OURS[path](**known)
    result = uncompiled(_call_ours, modes[-1], path, known)
    return _theirs[path](**arguments) if result is NotImplemented else result


def _call_ours(mode: Any, path: str, arguments: dict[str, Any]) -> Any:
    """NotImplemented for a score or mask function that only torch can compute."""
    mode.reach_reruns()
    count_as_compiled()
    try:
        return _OURS[path](**arguments)
    except ValueError as error:
        # torch's fails under a transform too, and would not say what to rewrite.
        if not is_refusal(error) or transforms_active() or forward_mode_active():
            raise
        warn_of_bypass(
            "replace_sdpa leaves a call of flex_attention to torch, which may take quadratic "
            f"memory and lack forward mode and second derivatives, since our {error}"
        )
    return NotImplemented


@cache
def _swaps() -> list[tuple[FunctionType, CodeType, CodeType]]:
    """Each function that this torch has, its own code, and the code that reroutes it."""
    swaps = []
    for path, ours in _OURS.items():
        home, name = f"torch.nn.attention.{path}".rsplit(".", 1)
        try:
            namespace = vars(importlib.import_module(home))  # now, as a block may import it later
            function = inspect.unwrap(namespace[name])
        except Exception:  # nobody can call it then, and SDPA must still be replaced
            continue
        if getattr(function, "__globals__", None) is not namespace or function.__closure__:
            continue
        own = function.__code__
        known = set(inspect.signature(ours).parameters)
        if ours is varlen_attn_out:
            known |= set(inspect.signature(varlen_attn).parameters)
        signature = inspect.signature(function)
        _theirs[path] = FunctionType(own, namespace)  # which is given every argument
        _unknown[path] = {n: p.default for n, p in signature.parameters.items() if n not in known}
        swaps.append((function, own, _rerouting_code(path, own)))
    never_a_frame_of_its_own(route, nor_its_callees=False)
    return swaps


def _rerouting_code(path: str, own: CodeType) -> CodeType:
    names = own.co_varnames[: own.co_argcount + own.co_kwonlyargcount]
    positional, by_keyword = names[: own.co_argcount], names[own.co_argcount :]
    source = _SOURCE.format(
        name=own.co_name, module=__name__, path=path,
        parameters=", ".join([*positional, "*", *by_keyword] if by_keyword else positional),
        arguments=", ".join(f"{name!r}: {name}" for name in names),
    )  # fmt: skip
    constants = compile(source, f"<{own.co_name} under replace_sdpa>", "exec").co_consts
    code = next(constant for constant in constants if isinstance(constant, CodeType))
    # Ours is fused as it is, and `torch.compile(flex_attention)` would only cost it derivatives.
    never_a_frame_of_its_own(FunctionType(code, {}), nor_its_callees=False)
    return code


def _hold(holder: object) -> None:
    with _lock:
        _holders.add(holder)
        for function, own, rerouting in _swaps():
            if function.__code__ is own:
                function.__code__ = rerouting


def _release(holder: object) -> None:
    with _lock:
        _holders.discard(holder)
        for function, own, rerouting in _swaps():
            if not _holders and function.__code__ is rerouting:
                function.__code__ = own


if hasattr(os, "register_at_fork"):  # or a child could inherit the lock from another thread
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
