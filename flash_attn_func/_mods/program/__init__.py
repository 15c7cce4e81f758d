"""`score_mod` and `mask_mod` as data: small pointwise programs, and their derivatives."""

from .evaluator import Evaluator
from .graph import (
    FLOATING,
    Graph,
    Kind,
    Node,
    Operand,
    Value,
    apply,
    depending_on,
    needed,
    pruned,
    where,
)
from .operands import STORED_DTYPES, check_operands, dtypes_of_kinds
from .operations import OPERATIONS
from .stage import FAULT, Jet, LoadGradient, Stage, stage_of
from .text import MOST_AXES, MOST_NODES, MOST_TENSORS, POSITIONS, Program, read_program

__all__ = [
    "FAULT",
    "FLOATING",
    "MOST_AXES",
    "MOST_NODES",
    "MOST_TENSORS",
    "OPERATIONS",
    "POSITIONS",
    "STORED_DTYPES",
    "Evaluator",
    "Graph",
    "Jet",
    "Kind",
    "LoadGradient",
    "Node",
    "Operand",
    "Program",
    "Stage",
    "Value",
    "apply",
    "check_operands",
    "depending_on",
    "dtypes_of_kinds",
    "needed",
    "pruned",
    "read_program",
    "stage_of",
    "where",
]
