"""A kernel that gives a hook one tile of 32 by 32 pairs."""

from __future__ import annotations

import triton
import triton.language as tl

from flash_attn_func._backends.triton.arguments import Captured
from flash_attn_func._backends.triton.kernels.mods import Coordinates


@triton.jit
def tabulate(
    floats: tl.tensor, doubles: tl.tensor, others: tl.tensor, hook: tl.constexpr, captured: Captured
):
    zero, tokens = tl.program_id(0), tl.arange(0, 32).to(tl.int64)
    at = Coordinates(zero, zero, zero, tokens[:, None], tokens[None, :])
    hook(floats, doubles, others, at, captured)
