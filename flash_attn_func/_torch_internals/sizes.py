"""Conditions on sizes, which in a trace may depend on data, as the length of `x[keep]` does."""

from __future__ import annotations

from collections.abc import Sequence
from operator import eq, ge

from torch import SymBool, SymInt, sym_not
from torch.compiler import is_dynamo_compiling


def is_known(condition: bool) -> bool:
    """False if it depends on data, so the code for False must serve every size."""
    if not (is_dynamo_compiling() or type(condition) is SymBool):
        return bool(condition)
    from torch.fx.experimental import symbolic_shapes

    if hasattr(symbolic_shapes, "guard_or_false"):
        return symbolic_shapes.guard_or_false(condition)
    try:  # torch 2.6
        return symbolic_shapes.guard_size_oblivious(condition)
    except symbolic_shapes.GuardOnDataDependentSymNode:
        return False


def is_assured(condition: bool) -> bool:
    """True if it depends on data, and the graph then asserts it."""
    if type(condition) is not SymBool:
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import expect_true

    return not is_known(sym_not(condition)) and expect_true(condition)


def are_assured_equal(first: list[int], second: list[int]) -> bool:
    if _are_numbers(first + second):
        return first == second
    return len(first) == len(second) and all(map(is_assured, map(eq, first, second)))


def are_known_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    if _are_numbers((*first, *second)):
        return tuple(first) == tuple(second)
    return len(first) == len(second) and all(map(is_known, map(eq, first, second)))


def is_any_known_zero(*sizes: int) -> bool:
    return 0 in sizes if _are_numbers(sizes) else any(is_known(size == 0) for size in sizes)


def are_known_descending(*sizes: int) -> bool:
    comparisons = map(ge, sizes, sizes[1:])
    return all(comparisons if _are_numbers(sizes) else map(is_known, comparisons))


def _are_numbers(sizes: Sequence[int]) -> bool:
    return not is_dynamo_compiling() and SymInt not in map(type, sizes)
