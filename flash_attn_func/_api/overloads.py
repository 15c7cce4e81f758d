"""What type checkers see of the functions whose flags choose between a tensor and a tuple.

A call of a union must suit each member, and has the union of their results. So one member checks
the arguments against the function's signature and adds no result, and the other reads the flags.
"""

# The overloads overlap only for two flags at once, which the functions refuse.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NoReturn, ParamSpec, Protocol, overload

from torch import Tensor

Parameters = ParamSpec("Parameters")
Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]
On = Literal[True]
Off = Literal[False]
# Every flag comes after `window_size`, so only a call with a positional tuple can hide one.
BeforeTheWindow = Tensor | float | None


class Signature(Protocol[Parameters]):
    __name__: str

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> NoReturn: ...


class Results(Protocol):
    __name__: str

    @overload
    def __call__(
        self,
        *args: BeforeTheWindow,
        return_attn_probs: Off = ...,
        return_lse: Off = ...,
        return_softmax_lse: Off = ...,
        **kwargs: object,
    ) -> Tensor: ...
    @overload
    def __call__(self, *args: object, return_attn_probs: On, **kwargs: object) -> Triple: ...
    @overload
    def __call__(self, *args: object, return_lse: On, **kwargs: object) -> Pair: ...
    @overload
    def __call__(self, *args: object, return_softmax_lse: On, **kwargs: object) -> Pair: ...
    @overload
    def __call__(
        self, *args: BeforeTheWindow, return_attn_probs: Off = ..., **kwargs: object
    ) -> Tensor | Pair: ...
    @overload
    def __call__(
        self,
        *args: BeforeTheWindow,
        return_attn_probs: bool,
        return_lse: Off = ...,
        **kwargs: object,
    ) -> Tensor | Triple: ...
    @overload
    def __call__(self, *args: BeforeTheWindow, **kwargs: object) -> Tensor | Pair | Triple: ...
    @overload
    def __call__(self, *args: object, **kwargs: object) -> Tensor | Any: ...


def typed_by_flags(function: Callable[Parameters, Any]) -> Signature[Parameters] | Results:
    """A decorator that leaves the function as it is."""
    return function
