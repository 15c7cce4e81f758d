"""torch.distributed.nn's collectives. Autograd can repeat their backward passes by itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._torch_internals.interception import Override
from .in_place import is_linear
from .linear import Linear, Rules, Tensors, as_tuple, is_beyond_autograd
from .refusals import without_gradient
from .tangents import agree_on_tangents, inexact_among, refuse_tangents

# The parameters of each Function. A last "input" stands for any number of them.
_PARAMETERS = {
    "_Broadcast": "rank group input",
    "_Gather": "rank group input",
    "_Scatter": "rank group input",
    "_Reduce": "rank op group input",
    "_Reduce_Scatter": "op group buffer input",
    "_AllGather": "group input",
    "_AllGatherBase": "buffer input group",
    "_AlltoAll": "group buffer input",
    "_AlltoAllSingle": "group buffer sizes sizes input",
    "_AllReduce": "op group input",
}
_RETURN_TUPLES = ("_Gather", "_AllGather", "_AlltoAll")


class _WithBuffers(Rules):
    """The primal and each tangent need buffers of their own."""

    def __init__(self, function: Any, args: Any, positions: list[int], buffer: int | None) -> None:
        super().__init__(function, args, positions)
        self._buffer = buffer
        if buffer is not None:
            self._is_list, self._constants[buffer] = not isinstance(args[buffer], Tensor), None
            self._shapes = [x.shape for x in as_tuple(args[buffer])]

    def arguments(self, tensors: Tensors) -> list[Any]:
        arguments = super().arguments(tuple([x.contiguous() for x in tensors]))
        if self._buffer is not None:
            fresh = [tensors[0].new_empty(shape) for shape in self._shapes]
            arguments[self._buffer] = fresh if self._is_list else fresh[0]
        return arguments

    def transpose(self, *cotangents: Tensor) -> Tensors:
        return super().transpose(*[x.contiguous() for x in cotangents])


def _with_rules(function: Any, apply: Callable[..., Any]) -> Callable[..., Any]:
    names, label = _PARAMETERS[function.__name__].split(), function.__name__.lstrip("_")

    def collective(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return apply(*args)
        given = dict(zip(names, args, strict=False))
        if "op" in given and not is_linear(given["op"]):
            refuse_tangents(name := f"{label} by {given['op']}", args)
            return without_gradient(name, apply(*args))
        if not is_beyond_autograd():
            return apply(*args)
        positions = [names.index("input"), *range(len(names), len(args))]
        tensors = [args[position] for position in positions]
        agree_on_tangents(label, list(inexact_among(tensors)), given["group"])
        buffer = names.index("buffer") if "buffer" in given else None
        rules = _WithBuffers(function, args, positions, buffer)
        results = Linear(rules.forward, rules.transpose)(*tensors)
        for target, result in zip(as_tuple(given.get("buffer", ())), results, strict=False):
            target.copy_(result)
        return results if function.__name__ in _RETURN_TUPLES else results[0]

    return collective


def overrides(module: Any) -> list[Override]:
    functions = [getattr(module, name) for name in _PARAMETERS if hasattr(module, name)]
    return [Override(function, "apply", partial(_with_rules, function)) for function in functions]
