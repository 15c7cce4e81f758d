"""The tensors and numbers of a problem that its program reads, and their dtypes."""

from __future__ import annotations

import torch

from ..._problem import Problem, accumulation_dtype, captured_name, named
from .graph import Kind, Node
from .text import Program, node_text

_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
# What a load of each kind can read in place.
STORED_DTYPES: dict[Kind, tuple[torch.dtype, ...]] = {
    "bool": (torch.bool,),
    "int": _INTEGERS,
    "float": _FLOATS,
    "double": _FLOATS,
}


def dtypes_of_kinds(q_dtype: torch.dtype) -> dict[Kind, torch.dtype]:
    real = accumulation_dtype(q_dtype)
    return {"bool": torch.bool, "int": torch.int64, "float": real, "double": torch.float64}


def numbers_for(kind: Kind, problem: Problem) -> tuple[float, ...]:
    """Those among which an "argument" node of this kind has its position."""
    return problem.options.program_integers if kind == "int" else problem.options.program_floats


def check_operands(problem: Problem, program: Program) -> None:
    """A saved program reaches the kernels without the interface, and they trust these facts."""
    tensors, axes = named(problem.inputs[0]), len(problem.batch_shape)

    def is_served(node: Node) -> bool:
        if node.op == "load":
            tensor = tensors.get(captured_name(int(node.constants[0])))
            if tensor is None or 0 in tensor.shape[axes:]:
                return False
            has_its_axes = tensor.dim() == axes + len(node.operands)
            return has_its_axes and tensor.dtype in STORED_DTYPES[node.kind]
        if node.op == "argument":
            return node.constants[0] < len(numbers_for(node.kind, problem))
        return problem.layout.sequence_ids is not None

    for node in program.nodes:
        if node.op in ("load", "argument", "batch") and not is_served(node):
            raise ValueError(f"the operands do not fit the program's {node_text(node)!r}")
