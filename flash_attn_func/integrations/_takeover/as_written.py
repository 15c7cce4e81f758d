"""Undoes what Dynamo does to a call in order to hand it to a torch function mode.

Without a mode, `x.unflatten(...)` or `a * b` is one node of the graph. A mode gets a function of
`Tensor` instead. If it calls that, Dynamo traces any Python source that the function has, which
may fail, and applies it even to operands that it does not suit, such as None or a NumPy array.
A mode also gets a checkpoint or a `torch.cond` as one call, and would miss all that is inside.

Import this only in code that Dynamo is tracing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._torch_internals.dynamo import higher_order_type
from ..._torch_internals.interception import Spy
from ..._torch_internals.trace_time import run_while_tracing

_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
_ARITHMETIC += ["lshift", "rshift", "and", "or", "xor"]
_COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
_HIGHER_ORDER = higher_order_type()
# By operator: the positions of the functions that it runs. Any other callable is their argument.
_FUNCTION_POSITIONS = {
    "tag_activation_checkpoint": (0,),
    "cond": (1, 2),
    "while_loop": (0, 1),
    "scan": (0,),
    "map_impl": (0,),
}
_NESTED_COMPILE_REGION = "invoke_subgraph"


def _operators() -> dict[str, tuple[str, int, bool]]:
    """By the function that a mode gets: the operator's name in `operator`, how many operands it
    has, and whether they come swapped. Where two operators share a function, either will do."""
    tensor = torch.empty(0)
    binary = _ARITHMETIC + _COMPARISONS + [f"i{name}" for name in _ARITHMETIC] + ["getitem"]
    uses: list[tuple[str, tuple[Any, ...]]] = [(name, (tensor, tensor)) for name in binary]
    uses += [(name, (1, tensor)) for name in _ARITHMETIC]
    uses += [(name, (tensor,)) for name in ("neg", "pos", "invert")]
    table: dict[str, tuple[str, int, bool]] = {}
    for name, operands in uses:
        with Spy():
            func = getattr(operator, f"__{name}__")(*operands)
        swapped = operands[0] is not tensor
        table.setdefault(func.__qualname__, (f"__{name}__", len(operands), swapped))
    return table


_OPERATORS = _operators()
_PYTHON_METHODS = {
    method.__qualname__: name
    for name, method in vars(Tensor).items()
    if isinstance(method, FunctionType) and not name.startswith("_")
}


def call_as_written(mode: TorchFunctionMode, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(func, _HIGHER_ORDER):
        return _call_higher_order(mode, func, args, kwargs)
    # Dynamo can neither hash nor name every Python function.
    if isinstance(func, FunctionType):
        key = run_while_tracing(_attribute, func, "__qualname__")
    elif isinstance(func, (MethodDescriptorType, WrapperDescriptorType)):
        key = func.__qualname__
    else:
        return func(*args, **kwargs)
    if key in _PYTHON_METHODS:
        return getattr(args[0], _PYTHON_METHODS[key])(*args[1:], **kwargs)
    if key in _OPERATORS:
        name, count, swapped = _OPERATORS[key]
        if len(args) == count and not kwargs:
            return getattr(operator, name)(*(args[::-1] if swapped else args))
    return func(*args, **kwargs)


def _attribute(owner: object, name: str) -> Any:
    return getattr(owner, name)


def _call_higher_order(
    mode: TorchFunctionMode, func: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    name = run_while_tracing(_attribute, func, "__name__")
    if name == _NESTED_COMPILE_REGION:  # it takes no closure, and only saves compile time
        return _under(mode, args[0])(*args[1:], **kwargs)
    if name in _FUNCTION_POSITIONS:
        positions = _FUNCTION_POSITIONS[name]
        with mode:  # Dynamo refuses a first change of the modes inside such a function
            args = [_under(mode, x) if i in positions else x for i, x in enumerate(args)]
    return func(*args, **kwargs)


def _under(mode: TorchFunctionMode, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return function(*args, **kwargs)

    return run
