"""Makes a public function one leaf to torch.fx and to Dynamo, and routes calls on DTensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._distributed.detection import any_dtensor
from .._interface.forcing import forced, use_backend
from .fx import record_if_proxied

Function = TypeVar("Function", bound=Callable[..., Any])

_dynamo_leaves: list[Callable[..., Any]] = []
_registered_with_dynamo = False


def register_with_dynamo() -> list[Callable[..., Any]]:
    """Returns the list of leaves, which later ones join."""
    global _registered_with_dynamo
    _registered_with_dynamo = True
    torch.compiler.allow_in_graph(_dynamo_leaves)
    return _dynamo_leaves


def leaf(function: Function) -> Function:
    position = len(_dynamo_leaves)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any_dtensor((*args, *kwargs.values())):
            from .._distributed.sharded import call_on_shards

            return call_on_shards(function, args, kwargs)
        return function(*args, **kwargs)

    def dynamo_leaf(*args: Any, backend: str | None, **kwargs: Any) -> Any:
        with use_backend(backend):
            return run(args, kwargs)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo performs an import that it traces, so it need not be loaded any earlier.
            # The leaf must come from that import: Dynamo 2.6 classifies closure cells beforehand.
            from .dynamo_registration import LEAVES

            # Reading the forced back end here makes Dynamo guard on it.
            return LEAVES[position](*args, backend=forced.name, **kwargs)
        node = record_if_proxied(public, args, kwargs, (*args, *kwargs.values()))
        return run(args, kwargs) if node is None else node

    # nnScaler patches a leaf in the module that `__module__` names, where callers look it up.
    public.__module__ = "flash_attn_func"
    dynamo_leaf.__name__ = dynamo_leaf.__qualname__ = function.__name__
    _dynamo_leaves.append(dynamo_leaf)
    if _registered_with_dynamo:
        register_with_dynamo()
    return cast(Function, public)
