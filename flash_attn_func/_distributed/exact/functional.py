"""The operators of torch's functional collectives, which give zero tangents by themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch_internals import innermost, outside_transforms
from ..._torch_internals.collectives import arguments_by_name, functional_operator, group_of, wait
from ..._torch_internals.interception import Override
from ..._torch_internals.tracers import is_tracing
from .linear import Linear, Tensors, as_tuple, is_beyond_autograd, is_recorded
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
# Before, the wrapper that defers the wait for a result had no gradient.
_CAN_DEFER = torch.__version__ >= "2.13"


def call_collective(name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inexact = list(inexact_among([*args, *kwargs.values()]))
    is_beyond = is_beyond_autograd()
    if not is_beyond and (not is_recorded(inexact) or is_tracing()):
        return operator(*args, **kwargs)
    (_, given), *others = arguments_by_name(operator, args, kwargs).items()
    options, tensors = dict(others), as_tuple(given)
    if name in ("wait_tensor", "wait_tensors") and (is_beyond or not _CAN_DEFER):
        with outside_transforms():
            for tensor in tensors:
                wait(innermost(tensor).detach())
        return given
    reduction = options.get("reduce_op", "sum")
    is_linear = isinstance(reduction, str) and reduction in ("sum", "avg")
    if not is_linear or name.removesuffix(_COALESCED) not in _TRANSPOSES:
        refuse_tangents(name if is_linear else f"{name} by {reduction}", inexact)
        return operator(*args, **kwargs)
    agree_on_tangents(name, inexact, group_of(options["group_name"]))
    collective = _Collective(name, operator, options, tensors, _CAN_DEFER and not is_beyond)
    results = Linear(collective.forward, collective.transpose)(*tensors)
    return results[0] if isinstance(given, Tensor) else list(results)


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
        options = {"reduce_op": "sum"} | self._options
        name, taken = _TRANSPOSES[self._name]
        operator = functional_operator(name + self._suffix)
        started = self._start(operator, cotangents, *map(options.get, taken.split()))
        results = list(map(wait, started))
        if self._name == "reduce_scatter_tensor" and options["reduce_op"] == "avg":
            results = [x / options["group_size"] for x in results]
        if self._name == "broadcast" and group_of(options["group_name"]).rank() != options["src"]:
            results = list(map(torch.zeros_like, results))
        return tuple([x.view(s).detach() for x, s in zip(results, self._shapes, strict=True)])


def overrides(module: Any) -> list[Override]:
    """The wrapper that defers a wait would drop a tangent."""

    def wrap(defer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def wait_or_defer(tensor: Tensor) -> Tensor:
            if torch.compiler.is_dynamo_compiling():
                return defer(tensor)
            must_wait = is_beyond_autograd() or (not _CAN_DEFER and tensor.requires_grad)
            return module.wait_tensor(tensor) if must_wait else defer(tensor)

        return wait_or_defer

    return [Override(module, "_maybe_wrap_tensor", wrap)]
