"""Plain torch as on a GPU, where float32 products round their operands if TF32 is allowed."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def to_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


class _RoundedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            args = [x if _is_exact(x) else to_tf32(x) for x in args]
        return func(*args, **(kwargs or {}))


def _is_exact(x):
    return x.dtype is not torch.float32 or x._is_zerotensor()


def with_tf32(function):
    def run(*args, **kwargs):
        is_allowed = torch.get_float32_matmul_precision() != "highest"
        with _RoundedProducts() if is_allowed else nullcontext():
            return function(*args, **kwargs)

    return run
