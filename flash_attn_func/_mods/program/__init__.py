"""`score_mod` and `mask_mod` as data: small pointwise programs, and their derivatives."""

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
from .operations import OPERATIONS
from .program import Program, check_operands, read_program
from .stage import FAULT, Jet, LoadGradient, Stage, stage_of

__all__ = [
    "FAULT",
    "FLOATING",
    "OPERATIONS",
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
    "needed",
    "pruned",
    "read_program",
    "stage_of",
    "where",
]
