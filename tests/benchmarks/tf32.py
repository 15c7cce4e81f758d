"""Plain torch as on a GPU, where float32 products round their operands if TF32 is allowed."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def to_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


class _RoundedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            args = [x if x._is_zerotensor() else to_tf32(x) for x in args]
        return func(*args, **(kwargs or {}))


def run_with_tf32(step, values):
    if torch.get_float32_matmul_precision() == "highest":
        return step(values)
    with _RoundedProducts():
        return step(values)
