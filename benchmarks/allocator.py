"""What glibc does with freed memory. Other allocators are left as they are."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory():
    """Plain torch is up to three times slower when its matrices are mapped afresh for each call.

    This cannot be undone, and raises a process's peak. It is not passed on to new programs.
    """
    if _IS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never


def return_freed_memory():
    """Otherwise it stays resident, where a later call could use it unseen."""
    gc.collect()
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
