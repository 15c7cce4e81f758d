"""Makes a public function one leaf to torch.fx and to Dynamo, and routes calls on DTensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._distributed.detection import any_dtensor
from .._settings import run_on, this_thread
from . import dynamo_leaves
from .fx import record_if_proxied

Function = TypeVar("Function", bound=Callable[..., Any])


def leaf(function: Function) -> Function:
    position = len(dynamo_leaves.LEAVES)

    def route(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any_dtensor((*args, *kwargs.values())):
            from .._distributed.sharded import call_on_shards

            return call_on_shards(function, args, kwargs)
        return function(*args, **kwargs)

    def dynamo_leaf(*args: Any, backend: str | None, **kwargs: Any) -> Any:
        return run_on(backend, route, args, kwargs)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo performs an import that it traces, so it need not be loaded any earlier.
            # The leaf must come from that import: Dynamo 2.6 classifies closure cells beforehand.
            from .dynamo_registration import LEAVES

            # Reading the forced back end here makes Dynamo guard on it.
            return LEAVES[position](*args, backend=this_thread.settings.backend, **kwargs)
        node = record_if_proxied(public, args, kwargs, (*args, *kwargs.values()))
        return route(args, kwargs) if node is None else node

    # nnScaler patches a leaf in the module that `__module__` names, where callers look it up.
    public.__module__ = "flash_attn_func"
    dynamo_leaf.__name__ = dynamo_leaf.__qualname__ = function.__name__
    dynamo_leaves.LEAVES.append(dynamo_leaf)
    return cast(Function, public)
