"""Which element goes where when short vectors are sliced, joined, broadcast or reduced.

torch itself answers, on tensors that hold the elements' numbers. So its rules and errors apply.
"""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..program import MOST_NODES
from .vocabulary import refusal

Shape = tuple[int, ...]
Placed = tuple[Shape, tuple[int, ...]]  # a result's shape, and the number of each of its elements


def settled(sizes: Sequence[int]) -> Shape:
    """A compiled graph then serves only these sizes, since its program is as long as they are."""
    shape = tuple([operator.index(size) for size in sizes])
    if not 0 < math.prod(shape) <= MOST_NODES:
        raise refusal(
            f"a tensor of shape {shape} as a vector, which may have 1 to {MOST_NODES} elements; "
            "index more of its axes"
        )
    return shape


def moved(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
) -> tuple[bool, tuple[Placed, ...]]:
    """Whether the operation gives several results, and each. Its operands are added to `tensors`,
    and their elements are numbered in that order."""
    positional = _frozen(tuple(args), tensors)
    named = tuple([(key, _frozen(value, tensors)) for key, value in kwargs.items()])
    return _answer(_moved, name, positional, named)


def grouped(shape: Shape, dim: Any, keepdim: bool) -> tuple[Shape, tuple[tuple[int, ...], ...]]:
    """The shape of a reduction's result, and the elements that make up each of its own."""
    axes = () if dim is None else dim if isinstance(dim, (tuple, list)) else (dim,)
    axes = tuple([operator.index(axis) for axis in axes])
    return _answer(_grouped, shape, axes, bool(keepdim))


def _frozen(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        first = sum([math.prod(settled(earlier.shape)) for earlier in tensors])
        tensors.append(value)
        return "tensor", first, settled(value.shape)
    if isinstance(value, (tuple, list)):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, *[_frozen(item, tensors) for item in value]
    if isinstance(value, slice):
        return "slice", *[_frozen(x, tensors) for x in (value.start, value.stop, value.step)]
    if value is None or value is Ellipsis:
        return ("none",) if value is None else ("ellipsis",)
    if isinstance(value, (Integral, torch.SymInt)) and not isinstance(value, bool):
        return "int", operator.index(value)
    raise refusal(f"{value!r} to rearrange a vector")


def _thawed(frozen: tuple[Any, ...]) -> Any:
    kind, *parts = frozen
    if kind == "tensor":
        return _numbers(parts[1]) + parts[0]
    if kind in ("none", "ellipsis", "int"):
        return parts[0] if parts else None if kind == "none" else Ellipsis
    items = [_thawed(part) for part in parts]
    return items if kind == "list" else tuple(items) if kind == "tuple" else slice(*items)


def _numbers(shape: Shape) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(shape)


def _moved(name: str, positional: Any, named: Any) -> tuple[bool, tuple[Placed, ...]]:
    function = getattr(Tensor, name, None) or getattr(torch, name)
    function = function if callable(function) else function.__get__  # such as .T
    result = function(*_thawed(positional), **{key: _thawed(value) for key, value in named})
    results = result if isinstance(result, tuple) else (result,)
    placed = tuple((settled(x.shape), tuple(x.flatten().tolist())) for x in results)
    return isinstance(result, tuple), placed


def _grouped(shape: Shape, axes: Shape, keepdim: bool) -> tuple[Shape, tuple[Shape, ...]]:
    numbers = _numbers(shape)
    result = numbers.sum(axes, keepdim)
    last = numbers.movedim(axes, tuple(range(-len(axes), 0)))
    return tuple(result.shape), tuple(map(tuple, last.reshape(result.numel(), -1).tolist()))


def _answer(function: Callable[..., Any], *constants: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return _kept_answer(function, *constants)
    from ..._torch_internals.trace_time import run_while_tracing

    return run_while_tracing(_untraced_answer, function, *constants)


def _untraced_answer(function: Callable[..., Any], *constants: Any) -> Any:
    """Dynamo takes only a plain function for a constant."""
    return _kept_answer(function, *constants)


@lru_cache(maxsize=1024)
def _kept_answer(function: Callable[..., Any], *constants: Any) -> Any:
    """A new thread has none of the caller's tracers, transforms and fake tensors.

    An executor would refuse the work once the main thread has ended.
    """
    answer: Future[Any] = Future()

    def work() -> None:
        try:
            answer.set_result(function(*constants))
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=work).start()
    return answer.result()
