"""The `torch.ops.flash_attn_func` operators: schemas, kernels, fakes and FLOP formulas."""

from . import flops
from .kernels import run_below_autograd, run_kernel, uncompiled
from .operators import LIBRARY, OPERATORS, Operator, call_operator

__all__ = [
    "LIBRARY",
    "OPERATORS",
    "Operator",
    "call_operator",
    "flops",
    "run_below_autograd",
    "run_kernel",
    "uncompiled",
]
