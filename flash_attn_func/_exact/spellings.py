"""Every function through which a layer of the table can be called."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_internals.interception import BUILT_IN_NAMESPACES, with_globals
from .table import LAYERS, REFUSED, Layer, is_product

# By these, a Python function of torch's hands its call to a mode.
_DISPATCH_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


def _built_in(name: str) -> Iterator[Callable[..., Any]]:
    yield from (getattr(space, name) for space in BUILT_IN_NAMESPACES if hasattr(space, name))
    if (operator := getattr(torch.ops.aten, name, None)) is not None:
        yield operator
        yield from (getattr(operator, overload) for overload in operator.overloads())


def _python_callers(names: set[str]) -> dict[Callable[..., Any], Callable[..., Any]]:
    """A mode is off inside a function that it intercepts. These copies can run with it on."""
    functions = [
        function
        for namespace in (F, torch.functional, Tensor)
        for function in vars(namespace).values()
        if isinstance(function, FunctionType)
        and names & {name.removeprefix("linalg_") for name in function.__code__.co_names}
    ]
    unchecked = dict.fromkeys(_DISPATCH_CHECKS, lambda *_: False)
    return {function: with_globals(function, unchecked) for function in functions}


def _hardsigmoid_in_place(input: Tensor) -> Tensor:
    return input.copy_(F.hardsigmoid(input.clone()))


def _scatter_reduce_in_place(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not is_product(dict([*enumerate(args, 1), *kwargs.items()])):
        return NotImplemented
    return input.copy_(input.clone().scatter_reduce(*args, **kwargs))


_ENTRIES = *LAYERS, *REFUSED
_OPERATORS = {name for layer in _ENTRIES for name in layer.operators.split()}

ENTRIES_OF: dict[Callable[..., Any], list[Layer]] = {
    function: [layer for layer in _ENTRIES if name in layer.operators.split()]
    for name in sorted(_OPERATORS)
    for function in _built_in(name)
}
# Functions that call a layer out of a mode's sight, each with one that calls it in sight,
# or that returns NotImplemented for a call that needs nothing.
REWRITTEN: dict[Callable[..., Any], Callable[..., Any]] = {
    **_python_callers({name.removeprefix("linalg_") for name in _OPERATORS}),
    **dict.fromkeys(_built_in("hardsigmoid_"), _hardsigmoid_in_place),
    **dict.fromkeys(_built_in("scatter_reduce_"), _scatter_reduce_in_place),
}
