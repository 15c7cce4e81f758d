"""The dispatcher and the autograd engine."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from .lookup import first_missing, private
from .transforms import transforms_active

_SPEED = "a shorter call"
_Key = private("torch._C.DispatchKey", _SPEED)
_KeySet = private("torch._C.DispatchKeySet", _SPEED)
_excluding = private("torch._C._ExcludeDispatchKeyGuard", _SPEED)
_unwrap_if_dead = private("torch._C._functorch.unwrap_if_dead", _SPEED)
_will_execute = private(
    "torch._C._will_engine_execute_node", "skipping unused gradients", lambda node: True
)
_backward_pass_id = private(
    "torch._C._current_graph_task_id", "telling a checkpoint's rerun from its first run", lambda: 0
)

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


def plain_tensor_ops(device: torch.device) -> AbstractContextManager[Any]:
    """Operators called inside skip autograd and autocast, and if possible view tracking."""
    return _publicly_plain(device) if _WRAPPER_KEYS is None else _excluding(_WRAPPER_KEYS)


@contextmanager
def _publicly_plain(device: torch.device) -> Iterator[None]:
    kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
    with torch.no_grad(), torch.autocast(kind, enabled=False):
        yield


def apply(function: Any, header: object, tensors: Sequence[Tensor]) -> Any:
    """`function.apply(header, *tensors)`, without its argument inspection where that is idle."""
    if transforms_active() or not _unwrap_if_dead:
        return function.apply(header, *tensors)
    # A tensor may outlive the transform that wrapped it, as those in vjp's closure do.
    base: Any = super(torch.autograd.Function, function)
    return base.apply(header, *map(_unwrap_if_dead, tensors))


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
