"""The inference fast path of torch's attention layers, which any mode turns off."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.sdpa.subclasses import warn_of_nested
from ..._settings import Overrides, this_thread
from ..._torch_internals.interception import Override, without_function_modes

LAYERS_WITH_A_FAST_PATH = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


def has_nested_query(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """nn.MultiheadAttention takes one only on its fast path."""
    query = args[0] if args else kwargs.get("query")
    return isinstance(query, Tensor) and query.is_nested


def leave_when_compiled(
    module: nn.MultiheadAttention, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook, since Dynamo overlooks a mode there.

    The attention's fast path needs its query to be its key, and that of the layer around it needs
    there to be no hook.
    """
    if (
        module.training
        or not torch.compiler.is_dynamo_compiling()
        or has_nested_query(args, kwargs)
    ):
        return args, kwargs
    if args:
        return (args[0].view_as(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "query": kwargs["query"].view_as(kwargs["query"])}


def call_on_nested(
    replaces_sdpa: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if replaces_sdpa:
        warn_of_nested()
    with without_function_modes():
        return call(*args, **kwargs)


def _call_attention(call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings = this_thread.settings
    replaces_sdpa = settings.sdpa is not None
    if (replaces_sdpa or settings.layers is not None) and has_nested_query(args, kwargs):
        return call_on_nested(replaces_sdpa, call, module, *args, **kwargs)
    if replaces_sdpa:
        args, kwargs = leave_when_compiled(module, args, kwargs)
    return call(module, *args, **kwargs)


def _call_layer(call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The layer takes its fast path only if this flag is set. It is cleared only in Dynamo's
    picture of the layer, so no other thread sees that."""
    if not torch.compiler.is_dynamo_compiling() or module.training or not this_thread.settings.sdpa:
        return call(module, *args, **kwargs)
    from ..._torch_internals.side_effects import allowing_side_effects

    flag = getattr(module, "activation_relu_or_gelu", 0)
    try:
        allowing_side_effects(lambda: setattr(module, "activation_relu_or_gelu", 0))
        return call(module, *args, **kwargs)
    finally:
        allowing_side_effects(lambda: setattr(module, "activation_relu_or_gelu", flag))


def _call_as_a_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return nn.Module.__call__(module, *args, **kwargs)  # looked up late, since torch.fx patches it


def _around(wrapper: Callable[..., Any], present: Callable[..., Any]) -> Callable[..., Any]:
    call = _call_as_a_module if present is nn.Module.__call__ else present

    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(call, module, *args, **kwargs)

    return __call__


# In a thread that is in no block, these only pass the call on. torch's `get_fastpath_enabled` must
# stay as it is, since Dynamo lists that function once for the process.
OVERRIDES_IN_A_BLOCK = Overrides(
    [
        Override(nn.MultiheadAttention, "__call__", partial(_around, _call_attention)),
        Override(nn.TransformerEncoderLayer, "__call__", partial(_around, _call_layer)),
    ]
)
