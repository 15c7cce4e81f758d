"""Conditions on sizes, which in a trace may depend on data, as the length of `x[keep]` does."""

from __future__ import annotations

from torch import SymBool
from torch.compiler import is_dynamo_compiling


def is_known(condition: bool) -> bool:
    """False if it depends on data, so the code for False must serve every size."""
    if not (is_dynamo_compiling() or type(condition) is SymBool):
        return bool(condition)
    from torch.fx.experimental import symbolic_shapes

    if hasattr(symbolic_shapes, "guard_or_false"):
        return symbolic_shapes.guard_or_false(condition)
    return symbolic_shapes.guard_size_oblivious(condition)  # torch 2.6


def is_assured(condition: bool) -> bool:
    """True if it depends on data, and the graph then asserts it. Not for code that Dynamo reads."""
    if type(condition) is not SymBool:
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import expect_true

    return expect_true(condition)
