"""Spares a process of the suite work that no test is about."""

import ctypes
import gc
import platform
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def trim_overheads():
    gc.set_threshold(50_000, 20, 20)
    if platform.libc_ver()[0] == "glibc":  # keep freed memory, whose pages would fault in again
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**28)


def seed(value):
    """`torch.manual_seed` formats the whole call stack for each kind of device that is not up."""
    if torch.cuda.is_available():
        torch.manual_seed(value)
    else:
        torch.default_generator.manual_seed(value)


@contextmanager
def quick_reference():
    """Replaces torch's kernels that are most of the reference's time. Run only the reference in
    here, so that the package always meets torch as users have it."""
    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch announces each override
        library.impl("bmm", _bmm, "CPU")
        for operator in (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor):
            torch.library._impls.discard(f"aten/{operator.__name__}/Meta")  # or 2.6 would refuse
            library.impl(operator, partial(_on_meta, operator), "Meta")
    try:
        yield
    finally:
        library._destroy()


def _bmm(a, b):
    """torch's float16 product also sums in float32 and rounds once, but on most CPUs it does so
    one number at a time."""
    wide = torch.float32 if a.dtype is torch.float16 else a.dtype
    return torch.bmm(a.to(wide), b.to(wide), out=a.new_empty(0, dtype=wide)).to(a.dtype)


def _on_meta(operator, a, b, **options):
    """In forward mode, torch stands a ZeroTensor in for a missing tangent. It takes the size and
    dtype of each sum or product with one from a meta kernel, which is slow Python."""
    dtype = torch.result_type(a, b)
    if not dtype.is_floating_point:
        return operator.py_kernels[torch.DispatchKey.Meta](a, b, **options)
    shape = np.broadcast_shapes(getattr(a, "shape", ()), getattr(b, "shape", ()))
    return torch.empty(shape, dtype=dtype, device="meta")
