"""Compiles the kernels ahead of their first use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from .cache import folder
from .loading import Kernels
from .toolchain import BFLOAT16_VARIANTS, VARIANTS, Unavailable, Variant, has_bfloat16_dot_products


def build_all(with_progress: Callable[[Sequence[Variant]], Iterable[Variant]]) -> tuple[bool, str]:
    """Whether every kernel is in the cache and loads, and a sentence that says where or why not."""
    kernels, variants = Kernels(), VARIANTS + BFLOAT16_VARIANTS * has_bfloat16_dot_products()
    try:
        for variant in with_progress(variants):
            kernels.get(variant)
    except Unavailable as error:
        return False, f"Cannot build the back end 'native_cpu', as {error}"
    return True, f"All {len(variants)} CPU kernels are in {folder()}."
