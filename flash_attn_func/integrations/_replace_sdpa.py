"""`replace_sdpa`: a torch function mode, which sees a call however its function was imported."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._functions.bypass import warn_of_bypass
from .._functions.sdpa import scaled_dot_product_attention
from .._functions.sdpa_subclasses import tensor_likes, warn_of_nested
from .._functions.subclasses import overriding
from .._settings import Block, Interception, Settings, this_thread
from .._torch_internals.dynamo import never_a_frame_of_its_own
from .._torch_internals.interception import Override, torch_sdpa, without_function_modes

_torch_multi_head_attention = F.multi_head_attention_forward
_torch_fastpath_enabled = torch.backends.mha.get_fastpath_enabled
_sdpa_operator = torch.ops.aten.scaled_dot_product_attention
_sdpa_overload = _sdpa_operator.default

_NEED_WEIGHTS_POSITION = list(inspect.signature(_torch_multi_head_attention).parameters).index(
    "need_weights"
)
_NEED_WEIGHTS = (
    "replace_sdpa cannot reach nn.MultiheadAttention with need_weights=True, its default, which "
    "builds the weights in quadratic memory. Pass need_weights=False."
)


class replace_sdpa(Block):
    """Send this thread's calls of torch's `scaled_dot_product_attention` to ours.

    It sees them however the function was imported, and inside `nn.MultiheadAttention` and the
    `nn.Transformer` layers. Blocks nest, and end cleanly on an error. It also decorates functions,
    generators and coroutines.

    - `nn.MultiheadAttention` calls no SDPA with `need_weights=True`, its default. That gets a
      warning, as do nested tensors and subclasses that keep their own attention.
    - The inference fast path of those layers is off, except for nested input. So
      `nn.TransformerEncoder` does not zero its padded positions.
    - A checkpoint, torch's or any `autograd.Function`, recomputes with the attention that its
      forward pass used, wherever and whenever the backward pass runs.
    - A tensor's hook or an unpack hook is covered if it was registered in the block, and a module's
      full backward hook if the module was called there. A hook on a built-in operation's `grad_fn`
      must open a block of its own.
    - `torch.compile` follows the block, with one graph for inside it and one for outside. On torch
      2.6, a block inside a compiled function needs a graph break.
    - TorchScript is not covered, nor are other threads. For `nn.DataParallel`, decorate the
      `forward` that they run.
    - Every other torch call in the block costs one more Python call, so for a small eager model
      wrap only the forward pass.

    Example:
        >>> layer = torch.nn.TransformerEncoderLayer(16, 2, dropout=0.0)
        >>> x = torch.randn(10, 1, 16)
        >>> with replace_sdpa():
        ...     out, tangent = torch.func.jvp(layer, (x,), (torch.randn_like(x),))
        >>> tangent.shape
        torch.Size([10, 1, 16])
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
        kwargs = kwargs or {}
        if func is torch_sdpa or func is _sdpa_operator or func is _sdpa_overload:
            if _replacing():
                func = scaled_dot_product_attention
        elif func is _torch_multi_head_attention and _replacing():
            values = [*args, *kwargs.values()]
            if overriding(values) or tensor_likes(values):
                return NotImplemented  # their turn: they know torch's function, and not our copy
            if _needs_weights(args, kwargs):
                warn_of_bypass(_NEED_WEIGHTS)
            func = _multi_head_attention
        elif torch.compiler.is_dynamo_compiling():
            from ._as_written import call_as_written

            return call_as_written(self, func, args, kwargs)
        return func(*args, **kwargs)


# Or it would be compiled anew for each torch call in a frame that Dynamo skips, such as DDP's.
never_a_frame_of_its_own(_Replacement.__torch_function__)


def _needs_weights(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if len(args) > _NEED_WEIGHTS_POSITION:
        return bool(args[_NEED_WEIGHTS_POSITION])
    return bool(kwargs.get("need_weights", True))


def _replacing() -> bool:
    """False in a backward pass begun in the block: it may recompute calls made outside."""
    return this_thread.settings.sdpa is not None


def _call_multi_head_attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The module takes nested tensors only on its fast path, which any mode turns off."""
    query: Any = args[0] if args else kwargs.get("query")
    if isinstance(query, torch.Tensor) and query.is_nested and _replacing():
        warn_of_nested()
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
