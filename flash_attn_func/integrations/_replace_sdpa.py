"""`replace_sdpa`: a torch function mode, which sees a call however its function was imported."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._functions.sdpa import scaled_dot_product_attention
from .._settings import Block, Interception, Settings, this_thread
from .._torch_internals.interception import Override, torch_sdpa, without_function_modes

_torch_multi_head_attention = F.multi_head_attention_forward
_torch_fastpath_enabled = torch.backends.mha.get_fastpath_enabled
_sdpa_operator = torch.ops.aten.scaled_dot_product_attention
_sdpa_overload = _sdpa_operator.default


class replace_sdpa(Block):
    """Send this thread's calls of torch's `scaled_dot_product_attention` to ours.

    That includes the calls inside `nn.MultiheadAttention` and the `nn.Transformer` layers, whose
    inference fast path is off in the block. A checkpoint recomputes with the attention that its
    forward pass used, wherever and whenever the backward pass runs. Also works as a decorator.
    """

    def _changed(self, outer: Settings) -> Settings:
        return Settings(backend=outer.backend, sdpa=_INTERCEPTION)


def _with_our_sdpa(function: Any) -> Callable[..., Any]:
    """A mode is off inside a function that it intercepts, so this copy calls ours by itself."""
    namespace = {**function.__globals__, torch_sdpa.__name__: scaled_dot_product_attention}
    del namespace["__name__"]  # or Dynamo would take torch's module for this namespace
    copy = types.FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    namespace[function.__name__] = copy  # what it hands on to the modes below ours
    return copy


_multi_head_attention = _with_our_sdpa(_torch_multi_head_attention)


class _Replacement(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_sdpa or func is _sdpa_operator or func is _sdpa_overload:
            if _replacing():
                func = scaled_dot_product_attention
        elif func is _torch_multi_head_attention and _replacing():
            func = _multi_head_attention
        return func(*args, **(kwargs or {}))


def _replacing() -> bool:
    """False in a backward pass begun in the block: it may recompute calls made outside."""
    return this_thread.settings.sdpa is not None


def _call_multi_head_attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The module takes nested tensors only on its fast path, which any mode turns off."""
    query: Any = args[0] if args else kwargs.get("query")
    if isinstance(query, torch.Tensor) and query.is_nested and _replacing():
        with without_function_modes():
            return nn.Module.__call__(module, *args, **kwargs)
    return nn.Module.__call__(module, *args, **kwargs)


def _fastpath_enabled() -> bool:
    """Any mode turns the fast path off, but Dynamo overlooks that."""
    if torch.jit.is_scripting():
        return True
    return _torch_fastpath_enabled() and not torch.compiler.is_dynamo_compiling()


# In a thread that is in no block, the overrides give the originals' results.
_INTERCEPTION = Interception(
    _Replacement,
    (
        Override(nn.MultiheadAttention, "__call__", lambda _: _call_multi_head_attention),
        Override(torch.backends.mha, "get_fastpath_enabled", lambda _: _fastpath_enabled),
    ),
)
