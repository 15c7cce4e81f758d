"""Writes the overloads of the public functions from their signatures.

python -m tests.project.overloads
"""

import inspect
from itertools import product

import flash_attn_func as fa

from ..support.tools import ROOT

PATH = ROOT / "flash_attn_func" / "_api" / "overloads.py"
FUNCTIONS = [
    *(getattr(fa, name) for name in fa.__all__ if name.startswith("flash_attn_")),
    fa.distributed.sequence_parallel_attn_func,
]
RESULT_OF_FLAG = {
    "return_attn_probs": "tuple[Tensor, Tensor, Tensor]",
    "return_lse": "tuple[Tensor, Tensor]",
    "return_softmax_lse": "tuple[Tensor, Tensor]",
}
HEADER = '''\
"""What type checkers see of the functions whose flags choose between a tensor and a tuple.

Generated from their signatures by `python -m tests.project.overloads`. Do not edit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, overload

from torch import Tensor

if TYPE_CHECKING:
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

    from .._mods.callables import MaskMod, ScoreMod

Overloads = TypeVar("Overloads")


def typed_as(protocol: Callable[..., Overloads]) -> Callable[[Any], Overloads]:
    """A decorator that gives a function this type, and leaves it as it is."""
    return lambda function: function


class Function(Protocol):
    __name__: str


# fmt: off'''


def overloads(parameters):
    """The parameters and the result of each, narrowest first."""
    flags = [name for name in parameters if name in RESULT_OF_FLAG]
    off = dict.fromkeys(flags, "Literal[False]")
    yield written(parameters, off), "Tensor"
    for flag, by_position in product(flags, (False, True)):
        types = off | {flag: "Literal[True]"}
        yield written(parameters, types, flag, by_position), RESULT_OF_FLAG[flag]
    for undecided in [[flag] for flag in flags] + [flags] * (len(flags) > 1):
        results = ["Tensor", *(RESULT_OF_FLAG[flag] for flag in undecided)]
        yield written(parameters, off | dict.fromkeys(undecided, "bool")), " | ".join(results)


def written(parameters, types, required=None, by_position=False):
    """A parameter can be required only by keyword, or along with all those before it."""
    names, parts = list(parameters), ["self"]
    without_default = names[: names.index(required) + 1] if by_position else [required]
    for name, parameter in parameters.items():
        by_keyword = parameter.kind is parameter.KEYWORD_ONLY
        if (by_keyword or (name == required and not by_position)) and "*" not in parts:
            parts.append("*")
        optional = parameter.default is not parameter.empty and name not in without_default
        parts.append(f"{name}: {types.get(name, parameter.annotation)}" + " = ..." * optional)
    return parts


def wrapped(parts):
    lines = [" " * 7]
    for part in parts:
        if len(f"{lines[-1]} {part},") > 100:
            lines.append(" " * 7)
        lines[-1] += f" {part},"
    return "\n".join(lines)


def source():
    classes = []
    for function in FUNCTIONS:
        methods = [
            f"    @overload\n    def __call__(\n{wrapped(parts)}\n    ) -> {result}: ...\n"
            for parts, result in overloads(inspect.signature(function).parameters)
        ]
        name = function.__name__.title().replace("_", "")
        classes.append(f"class {name}(Function, Protocol):\n{''.join(methods)}")
    return f"{HEADER}\n" + "\n\n".join(classes)


if __name__ == "__main__":
    PATH.write_text(source())
