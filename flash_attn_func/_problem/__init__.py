"""The vocabulary of every layer: a pass of attention, its operands and its results."""

from . import features
from .flat import Header, Slot, flatten
from .operands import (
    ROLES,
    UNBOUNDED,
    Inputs,
    Layout,
    Options,
    Outputs,
    Saved,
    grouped,
    named,
)
from .problem import (
    AUXILIARY,
    Pass,
    Problem,
    Results,
    accumulation_dtype,
    all_zero,
    compact,
    present,
    round_up,
    unchanged,
)

__all__ = [
    "AUXILIARY",
    "ROLES",
    "UNBOUNDED",
    "Header",
    "Inputs",
    "Layout",
    "Options",
    "Outputs",
    "Pass",
    "Problem",
    "Results",
    "Saved",
    "Slot",
    "accumulation_dtype",
    "all_zero",
    "compact",
    "features",
    "flatten",
    "grouped",
    "named",
    "present",
    "round_up",
    "unchanged",
]
