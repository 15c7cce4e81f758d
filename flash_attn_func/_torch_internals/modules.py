"""The private parts of nn.Module by which a model enters our modes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from .lookup import private

# The method that `module(...)` looks up on the instance, and that runs the hooks and `forward`.
CALL = "_call_impl" if private("torch.nn.Module._call_impl", "covering hooks") else "forward"
# The method by which nn.DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"


def remove_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Without its handle, which would not follow a copy of the module."""
    for key in [key for key, value in module._forward_pre_hooks.items() if value is hook]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)
