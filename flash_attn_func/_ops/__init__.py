"""The `torch.ops.flash_attn_func` operators: schemas, kernels, fakes and FLOP formulas."""

from . import flops
from .kernels import compute, run_kernel
from .operators import LIBRARY, OPERATORS, Operator, call_operator

__all__ = ["LIBRARY", "OPERATORS", "Operator", "call_operator", "compute", "flops", "run_kernel"]
