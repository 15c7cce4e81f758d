"""torch's own thread pool. A second pool would fight with OpenMP's spinning workers."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

import torch

# The process whose kernels first ran on several threads. A fork inherits OpenMP's record of those
# threads but not the threads, and would wait for them for ever.
_pool_owner: int | None = None


@cache
def entry_points() -> tuple[int, int]:
    """The addresses of `torch_parallel_for`, which recent releases export, and of `GOMP_parallel`
    in the OpenMP library that torch is linked to, under whatever name. 0 is for none."""
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / name))
    except OSError:
        library = ctypes.CDLL(None)

    def address(symbol: str) -> int:
        return ctypes.cast(getattr(library, symbol, 0), ctypes.c_void_p).value or 0

    return address("torch_parallel_for"), address("GOMP_parallel")


def claim(wanted: int) -> int:
    """How many threads a call may use."""
    global _pool_owner
    count = min(wanted, torch.get_num_threads())
    if count <= 1 or not any(entry_points()):
        return 1
    _pool_owner = _pool_owner or os.getpid()
    return count if _pool_owner == os.getpid() else 1
