"""Compiles the kernels ahead of their first use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from .cache import folder
from .loading import Kernels
from .toolchain import BFLOAT16_VARIANTS, VARIANTS, Unavailable, Variant, has_bfloat16_dot_products


def build_all(with_progress: Callable[[Sequence[Variant]], Iterable[Variant]]) -> tuple[bool, str]:
    """Whether every kernel that calls need is in the cache and loads, and where or why not."""
    kernels, variants = Kernels(), VARIANTS + BFLOAT16_VARIANTS * has_bfloat16_dot_products()
    try:
        for variant in with_progress(variants):
            kernels.get(variant)
    except Unavailable as error:
        if variant.real == "bfloat16":  # these come last, and calls can do without them
            return True, (
                f"{len(VARIANTS)} CPU kernels are in {folder()}. bfloat16 calls will multiply in "
                f"float32, as their own kernels cannot be built: {error}"
            )
        return False, f"Cannot build the back end 'native_cpu', as {error}"
    return True, f"All {len(variants)} CPU kernels are in {folder()}."
