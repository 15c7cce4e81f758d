"""The decorator of a kernel that the host launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import triton

from ..captured import PREFIX

# Read one element at a time, and often views at odd addresses.
_SMALL_TENSORS = {
    "own_offsets",
    "other_offsets",
    "q_offsets",
    "own_segments",
    "other_segments",
    "slopes",
    "t_slopes",
    "seeds",
    "block_table",
    "lse",
    "t_lse",
    "dlse",
    "t_dlse",
    "suspects",
    "witness",
}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, except that no size, stride or address causes a new compilation.

    An integer's annotation fixes its width. operands.py says how loads stay vectorised.
    """
    types = function.__annotations__
    unspecialised = [
        name
        for name, kind in types.items()
        if kind.startswith("tl.int") or name in _SMALL_TENSORS or name.startswith(PREFIX)
    ]
    return triton.jit(function, do_not_specialize=unspecialised)
