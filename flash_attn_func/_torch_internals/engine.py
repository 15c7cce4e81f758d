"""The dispatcher and the autograd engine."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from .lookup import first_missing, private
from .transforms import TRANSFORMS_ARE_KNOWN, transforms_active

_SPEED = "a shorter call"
_Key = private("torch._C.DispatchKey", _SPEED)
_KeySet = private("torch._C.DispatchKeySet", _SPEED)
_excluding = private("torch._C._ExcludeDispatchKeyGuard", _SPEED)
_unwrap_if_dead = private("torch._C._functorch.unwrap_if_dead", _SPEED)
_transformed_call = private("torch._functorch.autograd_function.custom_function_call", _SPEED)
_will_execute = private(
    "torch._C._will_engine_execute_node", "skipping unused gradients", lambda node: True
)
_backward_pass_id = private(
    "torch._C._current_graph_task_id", "telling a checkpoint's rerun from its first run", lambda: 0
)

_keys_of = private("torch._C._dispatch_keys", _SPEED)
_added_keys = private("torch._C._dispatch_tls_local_include_set", _SPEED)
_profiling = private("torch.autograd._profiler_enabled", _SPEED)

# Operators called inside skip their autograd kernel.
below_autograd = private(
    "torch._C._AutoDispatchBelowAutograd", "tracing attention or counting its FLOPs"
)
# The dispatcher stops at this key first while any torch.func transform is active.
TRANSFORM_DISPATCH_KEY = private(
    "torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode", "torch.func over an exported program"
)


def _wrapper_keys() -> Any:
    if first_missing(_Key, _KeySet, _excluding) is not None:
        return None
    keys = _KeySet(_Key.Undefined)
    for name, key in _Key.__members__.items():
        if name.startswith("Autocast") or name in ("AutogradFunctionality", "ADInplaceOrView"):
            keys = keys.add(key)
    return keys


_WRAPPER_KEYS = _wrapper_keys()


def plain_tensor_ops(like: Tensor) -> AbstractContextManager[Any]:
    """Operators called inside skip autograd and autocast, and if possible view tracking."""
    return _publicly_plain(like.device) if _WRAPPER_KEYS is None else _excluding(_WRAPPER_KEYS)


@contextmanager
def _publicly_plain(device: torch.device) -> Iterator[None]:
    kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
    with torch.no_grad(), torch.autocast(kind, enabled=False):
        yield


def _idle_keys() -> tuple[Any, Any]:
    """The keys of an ordinary CPU or CUDA tensor, and those that a thread adds by default."""
    if first_missing(_Key, _KeySet, _keys_of, _added_keys, _profiling) is not None:
        return None, None
    ordinary = _WRAPPER_KEYS.add(_Key.CPU).add(_Key.CUDA) if _WRAPPER_KEYS is not None else None
    return ordinary, _KeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)


_ORDINARY_KEYS, _DEFAULT_KEYS = _idle_keys()


def dispatch_is_idle(tensors: Sequence[Tensor]) -> bool:
    """Whether calling an operator would only call its kernel, with these very tensors.

    Each dispatch mode, tracer, subclass, lazy negation and other device shows as a key.
    """
    if _ORDINARY_KEYS is None or _profiling() or has_torch_function(tensors):
        return False
    keys = _ORDINARY_KEYS
    for tensor in tensors:
        keys = keys | _keys_of(tensor)
    return keys == _ORDINARY_KEYS and _added_keys() | _DEFAULT_KEYS == _DEFAULT_KEYS


_CAN_SHORTEN = first_missing(_unwrap_if_dead, _transformed_call) is None and TRANSFORMS_ARE_KNOWN


class LeanFunction(torch.autograd.Function):
    """A Function that takes one object and then only tensors, and has no default arguments.

    torch's `apply` inspects the arguments at every level of every transform. This one need not.
    """

    @classmethod
    def apply(cls, header: object, *tensors: Tensor) -> Any:
        if not _CAN_SHORTEN:
            return super().apply(header, *tensors)
        if transforms_active():
            return _transformed_call(cls, header, *tensors)
        # A tensor may outlive the transform that wrapped it, as those in vjp's closure do.
        plain = map(_unwrap_if_dead, tensors)
        return super(torch.autograd.Function, cls).apply(header, *plain)  # type: ignore[misc]


def backward_will_reach(node: Any) -> bool:
    """Whether the running backward pass uses a gradient sent to this graph node."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # raised for a leaf whose gradient autograd.grad returns
        return True


def may_be_reentrant_rerun() -> bool:
    """Whether a backward pass is running this code, other than for a non-reentrant checkpoint."""
    if _backward_pass_id() == -1:
        return False
    frame = inspect.currentframe()
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == ("torch.utils.checkpoint", "unpack_hook"):
            return False
        if module == "torch.autograd.function":
            return True
        frame = frame.f_back
    return True
