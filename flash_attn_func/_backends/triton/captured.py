"""How a program's tensors and numbers reach the kernels: as arguments, with any strides."""

from __future__ import annotations

from ctypes import c_double, c_float, c_int32, c_int64
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._mods.program import Kind, Stage, needed
from ..._problem import Problem, Results, captured_name, named, present
from .arguments import Captured

Role = Literal["value", "tangent", "gradient"]
TERMS: tuple[Role, ...] = "value", "tangent"


class Source(NamedTuple):
    """One tensor or integer that a hook reads."""

    part: Literal["sequence_ids", "tensor", "sharing", "size", "stride"] | Kind
    position: int = 0  # among the captured tensors, or the numbers of that kind
    axis: int = 0  # 0 is the batch
    role: Role = "value"


class Sources(NamedTuple):
    tensors: tuple[Source, ...]
    integers: tuple[Source, ...]


def read(sources: Sources, problem: Problem, gradients: Results) -> Captured:
    by_role = dict(zip(TERMS, map(named, problem.inputs), strict=False), gradient=gradients)
    options = problem.options

    def tensor(source: Source) -> Tensor:
        if source.part == "sequence_ids":
            return present(problem.layout.sequence_ids).contiguous()
        return by_role[source.role][captured_name(source.position)]

    def integer(source: Source) -> int:
        """A float goes as its bits, since the interpreter would leave it a Python number."""
        match source.part:
            case "sharing":
                return len(problem.q) // len(tensor(source))
            case "size":
                return tensor(source).shape[source.axis]
            case "stride":
                return tensor(source).stride(source.axis)
            case "float":
                return c_int32.from_buffer(c_float(options.program_floats[source.position])).value
            case "double":
                return c_int64.from_buffer(c_double(options.program_floats[source.position])).value
        return options.program_integers[source.position]

    tensors = (
        x.view(torch.uint8) if x.dtype is torch.bool else x for x in map(tensor, sources.tensors)
    )
    return Captured(tuple(tensors) or None, tuple(map(integer, sources.integers)) or None)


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
