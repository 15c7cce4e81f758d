"""The operators of torch's functional collectives, which give zero tangents by themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._torch_internals import innermost, never_compiled, outside_transforms
from ..._torch_internals.collectives import arguments_by_name, functional_operator, group_of, wait
from ..._torch_internals.interception import Override
from ..._torch_internals.tracers import is_tracing
from .linear import Linear, Tensors, as_tuple, is_beyond_autograd, is_recorded
from .refusals import without_gradient
from .tangents import agree_on_tangents, inexact_among, refuse_tangents

_COALESCED = "_coalesced"
# For each collective: its transpose, and the options for that. A reduction defaults to a sum.
_TRANSPOSES = {
    "all_reduce": ("all_reduce", "reduce_op group_name"),
    "all_gather_into_tensor": ("reduce_scatter_tensor", "reduce_op group_size group_name"),
    "reduce_scatter_tensor": ("all_gather_into_tensor", "group_size group_name"),
    "all_to_all_single": ("all_to_all_single", "input_split_sizes output_split_sizes group_name"),
    "broadcast": ("all_reduce", "reduce_op group_name"),
}
# Before, neither these operators nor the wrapper that defers a wait had gradients.
_HAS_GRADIENTS = torch.__version__ >= "2.13"


@never_compiled
def call_collective(name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inexact = list(inexact_among([*args, *kwargs.values()]))
    is_beyond = is_beyond_autograd()
    if not is_beyond and (not is_recorded(inexact) or is_tracing()):
        return operator(*args, **kwargs)
    (_, given), *others = arguments_by_name(operator, args, kwargs).items()
    options, tensors = dict(others), as_tuple(given)
    if name in ("wait_tensor", "wait_tensors") and (is_beyond or not _HAS_GRADIENTS):
        with outside_transforms():
            for tensor in tensors:
                wait(innermost(tensor).detach())
        return given
    if "reduce_op" in options:
        options["reduce_op"] = _as_text(options["reduce_op"])
    if (reduction := options.get("reduce_op", "sum")) not in ("sum", "avg"):
        refuse_tangents(label := f"{name} by {reduction}", inexact)
        result = operator(*args, **kwargs)
        return result if _HAS_GRADIENTS else without_gradient(label, result)
    if name.removesuffix(_COALESCED) not in _TRANSPOSES:
        refuse_tangents(name, inexact)
        return operator(*args, **kwargs)
    agree_on_tangents(name, inexact, group_of(options["group_name"]))
    collective = _Collective(name, operator, options, tensors, _HAS_GRADIENTS and not is_beyond)
    results = Linear(collective.forward, collective.transpose)(*tensors)
    return results[0] if isinstance(given, Tensor) else list(results)


def _as_text(reduction: Any) -> str:
    """torch 2.16 also takes a ReduceOp."""
    kind = getattr(reduction, "op", reduction)
    return str(getattr(kind, "name", kind)).lower()


class _Collective:
    """With `defers`, the primal is left in flight as torch leaves it, for its caller to await."""

    def __init__(
        self, name: str, operator: Any, options: dict[str, Any], tensors: Tensors, defers: bool
    ) -> None:
        self._name = name.removesuffix(_COALESCED)
        self._suffix = name.removeprefix(self._name)
        self._operator, self._options, self._defers = operator, options, defers
        self._shapes = [x.shape for x in tensors]

    def _start(self, operator: Any, tensors: Sequence[Tensor], *args: Any, **named: Any) -> Tensors:
        dense = [x.contiguous() for x in tensors]
        return as_tuple(operator(dense if self._suffix else dense[0], *args, **named))

    def forward(self, *tensors: Tensor) -> Tensors:
        defers, self._defers = self._defers, False
        results = self._start(self._operator, tensors, **self._options)
        return tuple([(x if defers else wait(x)).detach() for x in results])

    def transpose(self, *cotangents: Tensor) -> Tensors:
        options: dict[str, Any] = {"reduce_op": "sum"} | self._options
        name, taken = _TRANSPOSES[self._name]
        operator = functional_operator(name + self._suffix)
        started = self._start(operator, cotangents, *map(options.get, taken.split()))
        results = list(map(wait, started))
        if self._name == "reduce_scatter_tensor" and options["reduce_op"] == "avg":
            results = [x / options["group_size"] for x in results]
        if self._name == "broadcast" and group_of(options["group_name"]).rank() != options["src"]:
            results = list(map(torch.zeros_like, results))
        return tuple([x.view(s).detach() for x, s in zip(results, self._shapes, strict=True)])


def _same(tensor: Tensor) -> Tensors:
    return (tensor,)


def overrides(module: Any) -> list[Override]:
    """The wrapper that defers a wait would drop a tangent. Its `wait` cuts a view's graph."""

    def wrap(waiter: str, defer: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def wait_or_defer(result: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return defer(result)
            is_cut = not _HAS_GRADIENTS and is_recorded(as_tuple(result))
            return (getattr(module, waiter) if is_cut or is_beyond_autograd() else defer)(result)

        return wait_or_defer

    def keeping_graph(bare_wait: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def wait_with_graph(tensor: Tensor) -> Tensor:
            if torch.compiler.is_dynamo_compiling() or not is_recorded([tensor]):
                return bare_wait(tensor)
            return Linear(_same, _same, sends_zeros=False, is_settled=True)(tensor)[0]

        return wait_with_graph

    waiters = {"_maybe_wrap_tensor": "wait_tensor", "_maybe_wrap_tensors": "wait_tensors"}
    return [
        *[Override(module, x, partial(wrap, y)) for x, y in waiters.items() if hasattr(module, x)],
        Override(module.AsyncCollectiveTensor, "wait", keeping_graph),
    ]
