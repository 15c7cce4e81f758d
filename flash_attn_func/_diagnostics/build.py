"""Compiles the CPU kernels ahead of their first use."""

from __future__ import annotations

import sys

from .._backends import native_cpu
from .._backends.native_cpu.cache import folder
from .._backends.native_cpu.toolchain import VARIANTS, Unavailable
from .text import with_progress


def build() -> bool:
    """True if every kernel is in the cache, and loads."""
    try:
        for variant in with_progress(VARIANTS):
            native_cpu.kernels.get(variant)
    except Unavailable as error:
        print(f"Cannot build the back end 'native_cpu', as {error}", file=sys.stderr)
        return False
    print(f"All {len(VARIANTS)} CPU kernels are in {folder()}.")
    return True
