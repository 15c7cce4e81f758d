"""Indexing, and the functions of short vectors that do not work on each element by itself.

Each takes the log, then torch's parameters.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import places, vocabulary
from .log import Log
from .vocabulary import Reference, refusal

_VIEWS = (
    "select", "narrow", "unbind", "split", "chunk", "squeeze", "unsqueeze", "flatten", "unflatten",
    "view", "reshape", "expand", "expand_as", "transpose", "permute", "movedim", "t", "T", "mT",
)  # fmt: skip
_JOINS = "stack", "cat", "concat", "concatenate"
_COPIES = *_JOINS, "flip", "roll"


class Extreme(NamedTuple):
    values: Tensor
    indices: Tensor


def move(name: str, log: Log, *args: Any, **kwargs: Any) -> Any:
    """An operation that only rearranges elements."""
    tensors: list[Tensor] = []
    is_several, placed = places.moved(name, args, kwargs, tensors)
    joins, log.has_vectors = name in _JOINS, True
    if len(tensors) > 1 and not joins and name != "expand_as":
        raise refusal(f"a tensor as a size, an axis or a slice's bound, in {name}")
    dtypes = [x.dtype for x in (tensors if joins else tensors[:1])]
    dtype = vocabulary.promoted(dtypes, False, False, torch.bool)
    elements = [element for x in tensors for element in log.elements(log.cast(x, dtype))]
    results = [log.placeholder([elements[n] for n in its], dtype, shape) for shape, its in placed]
    if name not in _COPIES:
        for x in (tensors[0], *results):
            log.shared[x] = True
    return tuple(results) if is_several else results[0]


def index(log: Log, table: Tensor, key: Any) -> Tensor:
    given = list(key) if isinstance(key, tuple) else [key]
    items = list(given)
    while items and vocabulary.selects_everything(items[-1]):
        items.pop()
    if any(item is Ellipsis for item in items):  # what follows it counts from the last axis
        items = given
    for item in items:
        _require_index(item)
    named_axes = len([item for item in items if item is not None and item is not Ellipsis])
    if named_axes > table.dim():
        raise IndexError(f"{named_axes} indices for a tensor of shape {tuple(table.shape)}")
    if not items:
        return table
    if log.is_table(table) and all(isinstance(x, (Tensor, Integral, torch.SymInt)) for x in items):
        part = log.load(table, items)
        if not any(isinstance(x, Tensor) for x in items):  # a view
            views = log.shared if part.dim() > 0 else log.row_elements
            log.shared[table] = views[part] = True
        return part
    if not any(isinstance(item, Tensor) for item in items):
        return move("__getitem__", log, table, tuple(items))
    return _mixed_index(log, table, items, table.dim() - named_axes)


def _require_index(item: Any) -> None:
    if isinstance(item, Tensor):
        if item.dtype is torch.uint8 and item.numel() > 1:
            raise refusal("a vector of torch.uint8 as an index, which torch takes for a mask")
    elif isinstance(item, (list, tuple)):
        if not all(type(x) is int for x in item):
            raise refusal("a list of indices that are not all ints")
    elif item is None or item is Ellipsis or isinstance(item, slice):
        return
    elif isinstance(item, bool) or not isinstance(item, (Integral, torch.SymInt)):
        raise refusal(f"an index of type {type(item).__name__}")


def _mixed_index(log: Log, table: Tensor, items: list[Any], ellipsis_axes: int) -> Tensor:
    """The axes that tensors index go to the front, and all the rest of the key is applied first."""
    tensors = [item for item in items if isinstance(item, Tensor)]
    rest = [item for item in items if not isinstance(item, Tensor)]
    bounds = [x for item in rest if isinstance(item, slice) for x in (item.start, item.stop)]
    if any(isinstance(x, Tensor) for x in bounds):
        raise refusal("a tensor as a slice's bound")
    if any(x.dim() > 0 for x in tensors):
        raise refusal("a vector of indices beside a slice, or into a computed vector")
    if len(rest) > 1 and any(isinstance(item, (list, tuple)) for item in rest):
        raise refusal("a list of indices beside both a tensor and another kind of index")
    if not any(item is Ellipsis for item in items):
        items = [*items, Ellipsis]
    whole = [slice(None)] * ellipsis_axes
    items = [x for item in items for x in (whole if item is Ellipsis else [item])]
    by_axis = [item for item in items if item is not None]
    axes = [axis for axis, item in enumerate(by_axis) if isinstance(item, Tensor)]
    # No slice touches the front axes, since torch 2.6 would then guard on their lengths.
    front, key = tuple(range(len(axes))), (..., *[x for x in items if not isinstance(x, Tensor)])
    if table not in log.traced:
        return log.load(table.movedim(tuple(axes), front)[key], tensors)
    table = move("movedim", log, log.operation("clone", table), tuple(axes), front)
    table = move("__getitem__", log, table, key)
    for tensor in tensors:
        table = _over(log, "pick", table, 0, False, table.dtype, (log.reference(tensor),))
    return table


def _over(
    log: Log,
    name: str,
    input: Tensor,
    dim: Any,
    keepdim: bool,
    dtype: torch.dtype,
    first: tuple[Reference, ...] = (),
    named: Any = (),
) -> Tensor:
    """One step for each element of the result, on all the elements that it reduces."""
    shape, groups = places.grouped(places.settled(input.shape), dim, keepdim)
    elements, log.has_vectors = log.elements(input), True
    steps = [log.step(name, dtype, (*first, *[elements[n] for n in x]), named) for x in groups]
    return log.placeholder(steps, dtype, shape)


def _floating(name: str, dtype: torch.dtype) -> torch.dtype:
    if not dtype.is_floating_point:
        raise refusal(f"{name} on {dtype}")
    return dtype


def _reduce(
    name: str, log: Log, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if dtype is None:
        dtype = input.dtype
        if name in ("sum", "prod", "logsumexp") and not dtype.is_floating_point:
            dtype = torch.get_default_dtype() if name == "logsumexp" else torch.int64
    dtype = _floating(name, dtype) if name == "mean" else dtype
    return _over(log, name, input, dim, keepdim, dtype)


def _logical(name: str, log: Log, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    if isinstance(dim, (tuple, list)) and len(dim) == 0:  # which elsewhere means every axis
        input, dim, keepdim = move("unsqueeze", log, input, 0), 0, False
    result = _over(log, f"logical_{name}", input, dim, keepdim, torch.bool)
    return log.cast(result, torch.uint8) if input.dtype is torch.uint8 else result


def _place(name: str, log: Log, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The step counts in its operands' dtype, which must hold any place."""
    wide = torch.float32 if input.dtype.is_floating_point else torch.int64
    dtype = vocabulary.common_dtype(input.dtype, wide)
    return log.cast(_over(log, name, input, dim, keepdim, dtype), torch.int64)


def _extreme(
    name: str, log: Log, input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Tensor | Extreme:
    if other is not None or isinstance(dim, Tensor):
        return log.operation(name, input, dim if other is None else other)
    if dim is None:
        return _reduce(f"a{name}", log, input)
    values = _reduce(f"first_{name}", log, input, dim, keepdim)
    return Extreme(values, _place(f"arg{name}", log, input, dim, keepdim))


def _norm(
    log: Log, input: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    dtype = _floating("norm", dtype or input.dtype)
    if p is None or (isinstance(p, str) and p == "fro"):
        p = 2
    if isinstance(p, (str, Tensor)) or p <= 0:
        raise refusal(f"a norm of order {p!r}")
    if p == 1 or p == math.inf:
        sizes = log.operation("abs", input)
        return _over(log, "sum" if p == 1 else "amax", sizes, dim, keepdim, dtype)
    named = () if p == 2 else (("p", log.reference(p)),)
    return _over(log, "norm", input, dim, keepdim, dtype, (), named)


def _vector_norm(log: Log, x: Tensor, ord: Any = 2, *args: Any, **kwargs: Any) -> Tensor:
    return _norm(log, x, ord, *args, **kwargs)


def _linalg_norm(
    log: Log, A: Tensor, ord: Any = None, dim: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    axes = A.dim() if dim is None else len(dim) if isinstance(dim, (tuple, list)) else 1
    if axes != 1 and ord is not None and not isinstance(ord, str):
        raise refusal(f"a matrix norm of order {ord!r}")
    return _norm(log, A, ord, dim, *args, **kwargs)


def _normalize(log: Log, input: Tensor, p: Any = 2, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    length = log.operation("clamp_min", _norm(log, input, p, dim, True), eps)
    return log.operation("div", input, length)


def _cosine_similarity(log: Log, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    if x1.shape != x2.shape:
        raise refusal(f"cosine_similarity of shapes {tuple(x1.shape)} and {tuple(x2.shape)}")
    return _vecdot(log, _normalize(log, x1, 2, dim, eps), _normalize(log, x2, 2, dim, eps), dim=dim)


def _vecdot(log: Log, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """Products of half types are not rounded before they are added."""
    dtype = vocabulary.common_dtype(x.dtype, y.dtype)
    wide = vocabulary.common_dtype(dtype, torch.float32) if dtype.is_floating_point else dtype
    products = log.operation("mul", log.cast(x, wide), log.cast(y, wide))
    return log.cast(_over(log, "sum", products, dim, False, wide), dtype)


def _matmul(log: Log, input: Tensor, other: Tensor) -> Tensor:
    if 0 in (input.dim(), other.dim()) or input.shape[-1] != other.shape[-min(other.dim(), 2)]:
        raise refusal(f"a product of shapes {tuple(input.shape)} and {tuple(other.shape)}")
    if other.dim() == 1:
        return _vecdot(log, input, other)
    if input.dim() > 1:
        other = move("unsqueeze", log, log.operation("clone", other), -3)
    return _vecdot(log, move("unsqueeze", log, log.operation("clone", input), -1), other, dim=-2)


def _dot(log: Log, input: Tensor, tensor: Tensor) -> Tensor:
    if input.dim() != 1 or tensor.dim() != 1:
        raise refusal(f"dot of shapes {tuple(input.shape)} and {tuple(tensor.shape)}")
    return _matmul(log, input, tensor)


def _linear(log: Log, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    columns = move("t", log, weight) if weight in log.traced else weight.t()
    product = _matmul(log, input, columns)
    return product if bias is None else log.operation("add", product, bias)


def _cross(log: Log, input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    axis = -1 if dim is None else dim
    if input.dim() != other.dim() or input.shape[axis] != 3 or other.shape[axis] != 3:
        raise refusal(f"cross of shapes {tuple(input.shape)} and {tuple(other.shape)}")
    if dim is None and 3 in [*input.shape[:-1]]:  # torch has two defaults
        raise refusal(f"cross of shape {tuple(input.shape)} without dim")

    def product(a: Tensor, b: Tensor) -> Tensor:
        return log.operation("mul", move("roll", log, a, -1, axis), move("roll", log, b, 1, axis))

    return log.operation("sub", product(input, other), product(other, input))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "getitem": index,
    **{name: partial(move, name) for name in (*_VIEWS, *_COPIES)},
    **{x: partial(_reduce, x) for x in ("sum", "mean", "prod", "amax", "amin", "logsumexp")},
    **{name: partial(_logical, name) for name in ("any", "all")},
    **{name: partial(_place, name) for name in ("argmax", "argmin")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _vector_norm,
    "dist": lambda log, input, other, p=2: _norm(log, log.operation("sub", input, other), p),
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "dot": _dot,
    "linalg_vecdot": _vecdot,
    "matmul": _matmul,
    "rmatmul": lambda log, input, other: _matmul(log, other, input),
    "linear": _linear,
    "cross": _cross,
    "linalg_cross": _cross,
}
