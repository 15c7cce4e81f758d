"""One call of a layer, as a function of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._problem import is_autocasting
from .table import Arguments, Layer

# Other names that torch accepts for the formulas' parameters.
_ALIASES: dict[int | str, int | str] = {
    **dict.fromkeys(["self", "A", "a", "x", "x1"], "input"),
    **dict.fromkeys(["x2", "tau", "input2"], "other"),
    **{"axis": "dim", "keepdims": "keepdim"},
}


def results_of(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


def with_leading(result: Any, leading: Sequence[Tensor]) -> Any:
    """An operator's result, of the same type, with these in the place of its first tensors."""
    if not isinstance(result, tuple):
        return leading[0]
    return type(result)([*leading, *result[len(leading) :]])


def operands_among(layer: Layer, arguments: Arguments) -> dict[int | str, Tensor]:
    """Integer tensors too: a transform that wraps them must see them enter a Function."""
    tensors = {place: x for place, x in arguments.items() if isinstance(x, Tensor)}
    return {place: x for place, x in tensors.items() if place not in layer.updates}


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < torch.float32.itemsize else x


class Call:
    """It holds no operand, so that checkpoints and saved-tensor hooks decide what is kept."""

    def __init__(self, layer: Layer, function: Callable[..., Any], arguments: Arguments) -> None:
        self.layer, self._function = layer, function
        self._places = list(operands_among(layer, arguments))
        self._constants = {
            place: None if place in self._places or place in layer.updates else value
            for place, value in arguments.items()
        }
        self._device = arguments[self._places[0]].device.type
        is_casting = is_autocasting(self._device)
        self._cast_to = torch.get_autocast_dtype(self._device) if is_casting else None

    def fused(self, *operands: Tensor) -> tuple[Tensor, ...]:
        """torch's operator once more, without its updates of running statistics."""
        with self._autocast(self._cast_to):
            result = invoke(self._function, self._arguments(operands))
        return results_of(result)[: self.layer.results]

    def written_out(self, dtypes: Sequence[torch.dtype], *operands: Tensor) -> tuple[Tensor, ...]:
        widened = list(map(_widened, operands))
        own = self.layer.formula.__code__.co_varnames
        named = {
            place if place in own else _ALIASES.get(place, place): value
            for place, value in self._arguments(widened).items()
        }
        with self._autocast(None):
            results = results_of(invoke(self.layer.formula, named))
        return tuple([x.to(dtype) for x, dtype in zip(results, dtypes, strict=True)])

    def _arguments(self, operands: Sequence[Tensor]) -> Arguments:
        return self._constants | dict(zip(self._places, operands, strict=True))

    def _autocast(self, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
        if dtype is None and not is_autocasting(self._device):
            return nullcontext()
        return torch.autocast(self._device, dtype, enabled=dtype is not None, cache_enabled=False)


def invoke(function: Callable[..., Any], arguments: Arguments) -> Any:
    args = [value for place, value in arguments.items() if isinstance(place, int)]
    return function(*args, **{p: value for p, value in arguments.items() if isinstance(p, str)})
