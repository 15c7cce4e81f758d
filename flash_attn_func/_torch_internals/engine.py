"""The dispatcher and the autograd engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from .lookup import first_missing, private, shortcut
from .stack import frames, module_of
from .transforms import TRANSFORMS_ARE_KNOWN, any_plain_dual, transforms_active

_Key = shortcut("torch._C.DispatchKey")
_KeySet = shortcut("torch._C.DispatchKeySet")
_excluding = shortcut("torch._C._ExcludeDispatchKeyGuard")
_unwrap_if_dead = shortcut("torch._C._functorch.unwrap_if_dead")
_transformed_call = shortcut("torch._functorch.autograd_function.custom_function_call")
_innermost_transform = shortcut("torch._C._functorch.peek_interpreter_stack")
_in_python = shortcut("torch._functorch.pyfunctorch.coerce_cinterpreter")
# No proof for these two: a backward pass at import would start threads, which a fork loses.
_will_execute = shortcut("torch._C._will_engine_execute_node", lambda node: True)
_backward_pass_id = shortcut("torch._C._current_graph_task_id", lambda: 0)

_as_bits = shortcut("torch._C.DispatchKeySet.raw_repr")
_keys_of = shortcut("torch._C._dispatch_keys")
_added_keys = shortcut("torch._C._dispatch_tls_local_include_set")
_profiling = shortcut("torch.autograd._profiler_enabled")
_requires_grad = attrgetter("requires_grad")

# Operators called inside skip their autograd kernel.
below_autograd = private(
    "torch._C._AutoDispatchBelowAutograd", "tracing attention or counting its FLOPs"
)
# The dispatcher stops at this key first while any torch.func transform is active.
TRANSFORM_DISPATCH_KEY = private(
    "torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode", "torch.func over an exported program"
)


def _key_set(names: Iterable[str]) -> Any:
    """Those of these keys that exist. One that is left out only costs a shortcut."""
    keys = [_KeySet(getattr(_Key, name)) for name in names if hasattr(_Key, name)]
    return reduce(or_, keys) if keys else None


_HAS_KEYS = first_missing(_Key, _KeySet, _excluding, _as_bits) is None
_WRAPPER_NAMES = [name for name in dir(_Key) if name.startswith("Autocast")]
_WRAPPER_NAMES += ["AutogradFunctionality", "ADInplaceOrView"]
_WRAPPER_KEYS = _key_set(_WRAPPER_NAMES) if _HAS_KEYS else None


def plain_tensor_ops(like: Tensor) -> AbstractContextManager[Any]:
    """Operators called inside skip autograd and autocast, and if possible view tracking."""
    return _publicly_plain(like.device) if _WRAPPER_KEYS is None else _excluding(_WRAPPER_KEYS)


@contextmanager
def _publicly_plain(device: torch.device) -> Iterator[None]:
    kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
    with torch.no_grad(), torch.autocast(kind, enabled=False):
        yield


def _other_bits(*names: str) -> int:
    keys = _key_set(names) if _HAS_KEYS else None
    return -1 if keys is None else ~_as_bits(keys)


_SEES_KEYS = _HAS_KEYS and first_missing(_keys_of, _added_keys, _profiling) is None
_UNUSUAL_ON_A_TENSOR = _other_bits("CPU", "CUDA", *_WRAPPER_NAMES)
_UNUSUAL_IN_A_THREAD = _other_bits("BackendSelect", "ADInplaceOrView")


def dispatch_is_idle(tensors: Sequence[Tensor]) -> bool:
    """Whether calling an operator would only call its kernel, with these very tensors.

    Each dispatch mode, tracer, subclass, lazy negation and other device shows as a key.
    """
    if not _SEES_KEYS or _profiling() or has_torch_function(tensors):
        return False
    on_tensors = reduce(or_, map(_as_bits, map(_keys_of, tensors)))
    return not (on_tensors & _UNUSUAL_ON_A_TENSOR or _as_bits(_added_keys()) & _UNUSUAL_IN_A_THREAD)


def is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing would differentiate, map, trace or see an operation on these tensors."""
    if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
        return False
    return dispatch_is_idle(tensors) and not any_plain_dual(tensors)


_CAN_SHORTEN = first_missing(_unwrap_if_dead, _transformed_call) is None and TRANSFORMS_ARE_KNOWN
_KEYS_OF_TRANSFORMS = (
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchDynamicLayerBackMode",
    "FuncTorchVmapMode",
)
_UNUSUAL_UNDER_A_TRANSFORM = _other_bits("BackendSelect", "ADInplaceOrView", *_KEYS_OF_TRANSFORMS)


def _only_transforms_watch(tensors: Sequence[Tensor]) -> bool:
    """Whether torch would hand a Function's call straight to the innermost transform."""
    if not (_SEES_KEYS and _innermost_transform and _in_python) or has_torch_function(tensors):
        return False
    return not _as_bits(_added_keys()) & _UNUSUAL_UNDER_A_TRANSFORM


class LeanFunction(torch.autograd.Function):
    """A Function that takes one object and then only tensors, and has no default arguments.

    torch's `apply` inspects the arguments at every level of every transform. This one need not.
    """

    @classmethod
    def apply(cls, header: object, *tensors: Tensor) -> Any:
        if not _CAN_SHORTEN:
            return super().apply(header, *tensors)
        # A tensor may outlive the transform that wrapped it, as those in vjp's closure do.
        live = map(_unwrap_if_dead, tensors)
        if not transforms_active():
            return super(torch.autograd.Function, cls).apply(header, *live)  # type: ignore[misc]
        if _only_transforms_watch(tensors):
            transform = _in_python(_innermost_transform())
            return transform.process(_transformed_call, (cls, header, *live), {})
        return _transformed_call(cls, header, *tensors)


def backward_will_reach(node: Any) -> bool:
    """Whether the running backward pass uses a gradient sent to this graph node."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # raised for a leaf whose gradient autograd.grad returns
        return True


def in_backward() -> bool:
    """True also where torch cannot tell."""
    return bool(_backward_pass_id() != -1)


def may_be_reentrant_rerun() -> bool:
    """Whether a backward pass is running this code, other than for a non-reentrant checkpoint."""
    if not in_backward():
        return False
    for frame in frames():
        if (module_of(frame), frame.f_code.co_name) == ("torch.utils.checkpoint", "unpack_hook"):
            return False
        if module_of(frame) == "torch.autograd.function":
            return True
    return True
