"""Spares a process of the suite work that no test is about."""

import ctypes
import gc
import platform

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
