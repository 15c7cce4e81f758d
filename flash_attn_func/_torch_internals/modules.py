"""The private parts of nn.Module by which a model enters our modes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from .lookup import private, proven

# The method by which nn.DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"
# For `isinstance`. Where TorchScript is gone, no module is one.
ScriptModule = private("torch.jit.ScriptModule", "refusing a scripted model", ())
_MODULE_CALL = nn.Module.__call__.__code__


def module_being_called(default: Any) -> Any:
    """The module whose `__call__` has called the caller of this function, if that is how."""
    frame = sys._getframe(2)
    return frame.f_locals["self"] if frame.f_code is _MODULE_CALL else default


def _is_looked_up_on_the_instance(_: object) -> bool:
    module = nn.Identity()
    vars(module)["_call_impl"] = lambda: module_being_called(None)
    return module() is module


_call_impl = proven("torch.nn.Module._call_impl", "covering hooks", _is_looked_up_on_the_instance)
# The method that `module(...)` looks up on the instance, and that runs the hooks and `forward`.
CALL = "_call_impl" if _call_impl else "forward"


def uncompiled_module(function: Any) -> Any:
    """What `torch.compile` has wrapped, if this is such a module and it adds no hook."""
    if type(function).__name__ != "OptimizedModule":
        return function
    has_hooks = any(hooks for name, hooks in vars(function).items() if name.endswith("_hooks"))
    return function if has_hooks else function._orig_mod


def remove_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """A forward hook or pre-hook. Its handle would not follow a copy of the module."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, value in list(hooks.items()) if value is hook]:
            hooks.pop(key, None)
            module._forward_pre_hooks_with_kwargs.pop(key, None)
