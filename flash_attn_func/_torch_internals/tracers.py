"""Whether a tensor's value may be read: a tracer would keep it as a constant."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from .lookup import private
from .transforms import MAKE_FX_MODULE, has_values, is_vmapped

# torch is removing TorchScript. Where it is gone, nothing can be tracing with it.
is_jit_tracing: Callable[[], bool] = private("torch.jit.is_tracing", "jit.trace", lambda: False)


def is_tracing() -> bool:
    """Under torch.compile, torch.export, torch.jit.trace or make_fx."""
    if torch.compiler.is_compiling() or is_jit_tracing():
        return True
    module = sys.modules.get(MAKE_FX_MODULE)
    return module is not None and module.get_proxy_mode() is not None


def is_exporting() -> bool:
    """torch 2.6 cannot tell that from compiling."""
    return bool(getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)())


def is_compiling_only() -> bool:
    """Under torch.compile, whose graph serves only this process and inputs that pass its guards."""
    return torch.compiler.is_compiling() and not is_exporting()


def is_readable(tensor: Tensor) -> bool:
    """Whether it has one value, which holds for this call. Reading may wait for its device."""
    return not is_tracing() and has_values(tensor) and not is_vmapped(tensor)
