"""How large an lse may be, for a derivative to rebuild the weights as exp(score - lse).

Their relative error is eps * |lse|. A row masked throughout with -1e9 would get weights of 1 each.
"""

from __future__ import annotations

import sys

import torch

from .._problem import Problem

LARGEST_LSE = {
    torch.float64: 2.0**15,  # an error of 7e-12
    torch.float32: 2.0**8,  # 3e-5
    torch.float16: 2.0**11,  # 2e-4 with a float32 lse, which is less than one rounding
    torch.bfloat16: 2.0**13,  # 1e-3, likewise
}


def may_have_approximate_lse(problem: Problem) -> bool:
    """Whether flash-attn may have served this problem's forward pass with scores of its own kind.
    Its tanh has 11 bits, and its causal ALiBi adds terms that grow with the length."""
    if not problem.options.softcap and problem.slopes is None:
        return False
    is_loaded = "flash_attn_2_cuda" in sys.modules or "flash_attn_3._C" in sys.modules
    return is_loaded and problem.options.backend != "triton"
