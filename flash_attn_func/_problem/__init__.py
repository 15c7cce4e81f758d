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
    ResultLayout,
    Results,
    accumulation_dtype,
    all_zero,
    compact,
    present,
    round_up,
    unchanged,
)
from .result_layouts import as_wanted, new_results_as_wanted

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
    "ResultLayout",
    "Results",
    "Saved",
    "Slot",
    "accumulation_dtype",
    "all_zero",
    "as_wanted",
    "compact",
    "features",
    "flatten",
    "grouped",
    "named",
    "new_results_as_wanted",
    "present",
    "round_up",
    "unchanged",
]
