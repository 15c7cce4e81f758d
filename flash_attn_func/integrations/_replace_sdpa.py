"""`replace_sdpa`: a torch function mode, which sees a call however its function was imported."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._functions.sdpa import scaled_dot_product_attention
from .._torch_internals.interception import (
    active_function_modes,
    backward_pass_id,
    deferred_code_overrides,
    torch_sdpa,
    without_function_modes,
)

_torch_multi_head_attention = F.multi_head_attention_forward
_torch_fastpath_enabled = torch.backends.mha.get_fastpath_enabled
_sdpa_operator = torch.ops.aten.scaled_dot_product_attention
_sdpa_overload = _sdpa_operator.default


@contextmanager
def replace_sdpa() -> Iterator[None]:
    """Send this thread's calls of torch's `scaled_dot_product_attention` to ours.

    That includes the calls inside `nn.MultiheadAttention` and the `nn.Transformer` layers, whose
    inference fast path is off in the block. A checkpoint recomputes with the attention that its
    forward pass used, wherever and whenever the backward pass runs. Also works as a decorator.
    """
    if torch.compiler.is_dynamo_compiling():
        with _Replacement():
            yield
    else:
        with _overrides, _Replacement(backward_pass_id()):
            yield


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
    def __init__(self, backward_pass: int = -1) -> None:
        super().__init__()
        self.backward_pass = backward_pass

    def applies(self) -> bool:
        """False in a backward pass begun in the block: it may recompute calls made outside."""
        return torch.compiler.is_dynamo_compiling() or self.backward_pass == backward_pass_id()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_sdpa or func is _sdpa_operator or func is _sdpa_overload:
            if self.applies():
                func = scaled_dot_product_attention
        elif func is _torch_multi_head_attention and self.applies():
            func = _multi_head_attention
        return func(*args, **(kwargs or {}))


def _replacing() -> bool:
    modes = active_function_modes()
    return any(isinstance(mode, _Replacement) and mode.applies() for mode in modes)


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


class _Overrides:
    """Functions of torch's, replaced while any thread is in a block. In the other threads they
    give the originals' results."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.open_blocks = 0
        self.originals: list[tuple[object, str, Any]] = []

    def __enter__(self) -> None:
        with self.lock:
            if self.open_blocks == 0:
                overrides = [
                    *deferred_code_overrides(_replacing, _in_a_block),
                    (nn.MultiheadAttention, "__call__", _call_multi_head_attention),
                    (torch.backends.mha, "get_fastpath_enabled", _fastpath_enabled),
                ]
                self.originals = [
                    (owner, name, vars(owner).get(name)) for owner, name, _ in overrides
                ]
                for owner, name, method in overrides:
                    setattr(owner, name, method)
            self.open_blocks += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.open_blocks -= 1
            if self.open_blocks == 0:
                for owner, name, original in self.originals:
                    if original is None:
                        delattr(owner, name)
                    else:
                        setattr(owner, name, original)


def _in_a_block(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with replace_sdpa():
            return function(*args)

    return call


_overrides = _Overrides()
