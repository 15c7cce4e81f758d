"""Spares a process of the suite work that no test is about."""

import ctypes
import gc
import platform
import warnings
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch.autograd import forward_ad

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def trim_overheads():
    gc.set_threshold(50_000, 20, 20)
    if platform.libc_ver()[0] == "glibc":  # keep freed memory, whose pages would fault in again
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**28)
    _size_zero_tangents_quickly()


def seed(value):
    """`torch.manual_seed` formats the whole call stack for each kind of device that is not up."""
    if torch.cuda.is_available():
        torch.manual_seed(value)
    else:
        torch.default_generator.manual_seed(value)


def _overriding(dispatch_key, kernels):
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch announces each override
        for name, kernel in kernels.items():
            torch.library._impls.discard(f"aten/{name}/{dispatch_key}")  # or 2.6 would refuse
            library.impl(name, kernel, dispatch_key)
    return library


@cache  # also keeps the library alive
def _size_zero_tangents_quickly():
    """In forward mode, torch stands a ZeroTensor in for a missing tangent. It takes the size and
    dtype of each sum or product with one from a meta kernel in Python, which is slow."""
    operators = torch.ops.aten.add.Tensor, torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor
    return _overriding("Meta", {op.__name__: _with_shortcut(op) for op in operators})


def _with_shortcut(operator):
    meta_kernel = operator.py_kernels[torch.DispatchKey.Meta]

    def kernel(a, b, **options):
        is_plain = all(type(x) in (torch.Tensor, float, int) for x in (a, b))
        if forward_ad._current_level >= 0 and is_plain:
            dtype = torch.result_type(a, b)
            if dtype.is_floating_point:
                shape = np.broadcast_shapes(getattr(a, "shape", ()), getattr(b, "shape", ()))
                return torch.empty(shape, dtype=dtype, device="meta")
        return meta_kernel(a, b, **options)

    return kernel


@contextmanager
def quick_float16_products():
    """For the reference. torch's own float16 product also sums in float32 and rounds once, but on
    most CPUs it does so one number at a time."""

    def bmm(a, b):
        wide = torch.float32 if a.dtype is torch.float16 else a.dtype
        out = a.new_empty(0, dtype=wide)
        return torch.bmm(a.to(wide), b.to(wide), out=out).to(a.dtype)

    library = _overriding("CPU", {"bmm": bmm})
    try:
        yield
    finally:
        library._destroy()
