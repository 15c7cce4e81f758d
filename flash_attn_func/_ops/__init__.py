"""The `torch.ops.flash_attn_func` operators: schemas, kernels, fakes and FLOP formulas."""

from . import flops, kernels
from .schemas import LIBRARY, OPERATORS, Operator, call_operator

__all__ = ["LIBRARY", "OPERATORS", "Operator", "call_operator", "flops", "kernels"]
