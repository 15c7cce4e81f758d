"""How a program's tensors and numbers reach the kernels: as arguments, with any strides."""

from __future__ import annotations

from ctypes import c_double, c_float, c_int32, c_int64
from typing import Literal

import torch

from ..._mods.program import Kind, Stage, needed
from ..._problem import Problem, Results, captured_name, captured_position, named
from .operands import Arguments, contiguous

Role = Literal["value", "tangent", "gradient"]
TERMS: tuple[Role, ...] = "value", "tangent"
PREFIX = "captured_"
SEQUENCE_IDS = f"{PREFIX}sequence_ids"


def tensor_name(tensor: int, role: Role) -> str:
    return f"{PREFIX}{tensor}_{role}"


def stride_name(tensor: int, role: Role, axis: int) -> str:
    """Axis 0 is the batch."""
    return f"{tensor_name(tensor, role)}_stride_{axis}"


def size_name(tensor: int, axis: int) -> str:
    """Axis 0 follows the batch."""
    return f"{PREFIX}{tensor}_size_{axis}"


def sharing_name(tensor: int) -> str:
    return f"{PREFIX}{tensor}_sharing"


def number_name(kind: Kind, position: int) -> str:
    return f"{PREFIX}{kind}_{position}"


def program_arguments(problem: Problem) -> Arguments:
    options = problem.options
    arguments: Arguments = {SEQUENCE_IDS: contiguous(problem.layout.sequence_ids)}
    for position, integer in enumerate(options.program_integers):
        arguments[number_name("int", position)] = integer
    # As bits, since the interpreter would leave a float a Python number.
    for position, number in enumerate(options.program_floats):
        arguments[number_name("float", position)] = c_int32.from_buffer(c_float(number)).value
        arguments[number_name("double", position)] = c_int64.from_buffer(c_double(number)).value
    for role, term in zip(TERMS, problem.inputs, strict=False):
        arguments |= tensor_arguments(named(term), role, len(problem.q))
    return arguments


def tensor_arguments(tensors: Results, role: Role, batch: int) -> Arguments:
    """Of the captured ones among these tensors."""
    arguments: Arguments = {}
    for name, given in tensors.items():
        if (position := captured_position(name)) is None:
            continue
        tensor = given.view(torch.uint8) if given.dtype is torch.bool else given
        arguments[tensor_name(position, role)] = tensor
        arguments[sharing_name(position)] = batch // len(tensor)
        for axis, stride in enumerate(tensor.stride()):
            arguments[stride_name(position, role, axis)] = stride
        for axis, size in enumerate(tensor.shape[1:]):
            arguments[size_name(position, axis)] = size
    return arguments


def with_gradients(stage: Stage) -> set[str]:
    """The wanted captured tensors that the score has a derivative in."""
    return {captured_name(int(stage.nodes[load].constants[0])) for load, _ in stage.gradients}


def mask_varies_by(problem: Problem, stage: Stage) -> set[str]:
    """Holds "batch" and "head" if mask_mod may differ along them."""
    tensors = named(problem.inputs[0])
    places = needed(stage.nodes, [] if stage.visible is None else [stage.visible])
    ops = set()
    for node in (stage.nodes[place] for place in places):
        is_mapped = node.op == "load" and len(tensors[captured_name(int(node.constants[0]))]) > 1
        ops.add("batch" if is_mapped else node.op)
    return ops & {"batch", "head"}
