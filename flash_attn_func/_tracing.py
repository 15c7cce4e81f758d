"""Makes a public function one leaf to torch.fx and to Dynamo."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.fx import Proxy

from ._forcing import forced, use_backend

Function = TypeVar("Function", bound=Callable[..., Any])

_dynamo_leaves: list[Callable[..., Any]] = []
_registered_with_dynamo = False


def register_with_dynamo() -> None:
    global _registered_with_dynamo
    _registered_with_dynamo = True
    torch.compiler.allow_in_graph(_dynamo_leaves)


def _find_proxy(values: Any) -> Proxy | None:
    for value in values:
        if isinstance(value, Proxy):
            return value
    return None


def _is_dtensor(value: object) -> bool:
    if type(value) is torch.Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def leaf(function: Function) -> Function:
    first_parameter = function.__code__.co_varnames[0]

    def run(*args: Any, **kwargs: Any) -> Any:
        if _is_dtensor(args[0] if args else kwargs.get(first_parameter)):
            from ._sharded import call_on_shards

            return call_on_shards(function, args, kwargs)
        return function(*args, **kwargs)

    def dynamo_leaf(*args: Any, backend: str | None, **kwargs: Any) -> Any:
        with use_backend(backend):
            return run(*args, **kwargs)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo performs an import that it traces, so it need not be loaded any earlier.
            from ._dynamo_registration import REGISTERED  # noqa: F401

            # Reading the forced back end here makes Dynamo guard on it.
            return dynamo_leaf(*args, backend=forced.name, **kwargs)
        proxy = _find_proxy((*args, *kwargs.values()))
        if proxy is not None:
            return proxy.tracer.create_proxy("call_function", public, args, kwargs)
        return run(*args, **kwargs)

    # nnScaler patches a leaf in the module that `__module__` names, where callers look it up.
    public.__module__ = __package__
    dynamo_leaf.__name__ = dynamo_leaf.__qualname__ = function.__name__
    _dynamo_leaves.append(dynamo_leaf)
    if _registered_with_dynamo:
        register_with_dynamo()
    return cast(Function, public)
