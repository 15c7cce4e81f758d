"""Chooses, from the derivatives in sight, between torch's operator and the layer's formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import (
    forward_mode_active,
    innermost,
    is_dual,
    is_vmapped,
    transform_order,
    transforms_active,
)
from .._torch_internals.lookup import IS_NEWER_THAN_TESTED
from .._torch_internals.tracers import is_exporting, is_jit_tracing
from .call import Call, invoke, operands_among, results_of, with_leading
from .nesting import refuse_third_derivative
from .rules import FusedLayer
from .table import Arguments, Layer


def may_be_differentiated() -> bool:
    """Of an eager operation that runs now. Forward mode does not heed `no_grad`."""
    return torch.is_grad_enabled() or transforms_active() or forward_mode_active()


def layer_for(entries: Sequence[Layer], arguments: Arguments) -> Layer | None:
    return next((x for x in entries if x.applies is None or x.applies(arguments)), None)


def call_exactly(
    entries: Sequence[Layer],
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    is_in_graph: bool,
) -> Any:
    """A captured graph may have opened a forward-mode level without telling Python."""
    arguments: Arguments = dict([*enumerate(args), *kwargs.items()])
    layer = layer_for(entries, arguments)
    operands = {} if layer is None else operands_among(layer, arguments)
    is_dense = all(x.layout is torch.strided and not x.is_nested for x in operands.values())
    if layer is None or not operands or not is_dense or kwargs.get("out") is not None:
        return function(*args, **kwargs)
    if not layer.maps_any_layout:
        operands = {p: x.contiguous() if is_vmapped(x) else x for p, x in operands.items()}
        arguments |= operands

    tensors = list(operands.values())
    order = transform_order()
    if "F" not in order and (is_in_graph or forward_mode_active()) and any(map(is_dual, tensors)):
        order = "D" + order
    is_recorded = torch.is_grad_enabled() and any(innermost(x).requires_grad for x in tensors)
    keeps_no_rule = is_exporting() or is_jit_tracing()
    is_left = (keeps_no_rule and not order) or (order in ("", "R") and not layer.is_deferred)
    needs_refusal = order == "R" and layer.misleads and not is_in_graph
    # The refusal knows torch's nodes by name, so on a newer torch the layer is prepared instead.
    is_prepared = needs_refusal and IS_NEWER_THAN_TESTED
    if not is_prepared and (is_left or _needs_nothing(layer, order, is_recorded)):
        result = invoke(function, arguments)
        if needs_refusal:
            refuse_third_derivative(results_of(result)[0])
        return result

    call = Call(layer, function, arguments)
    if not order or (order == "R" and layer.is_sound_in("R") and not keeps_no_rule):
        result = invoke(function, arguments)
        fused = results_of(result)[: layer.results]
        return with_leading(result, FusedLayer.apply(call, *fused, *tensors))
    if not layer.runs_under_transforms:
        return call.written_out([torch.promote_types(tensors[0].dtype, torch.float32)], *tensors)[0]
    # torch checks the arguments, updates any running statistics, and decides dtype and layout.
    result = invoke(function, arguments | {place: x.detach() for place, x in operands.items()})
    fused = results_of(result)[: layer.results]
    exact = call.written_out([x.dtype for x in fused], *tensors)
    return with_leading(result, list(map(_laid_out_like, fused, exact)))


@cache
def _needs_nothing(layer: Layer, order: str, is_recorded: bool) -> bool:
    """If autograd records the call, any number of backward passes may follow. No pattern tells
    three from more."""
    unannounced = ["R", "RR", "RRR"] if is_recorded else ["L"] if order == "R" else []
    return all(layer.is_sound_in(outer + order) for outer in ["", *unannounced])


def _laid_out_like(model: Tensor, tensor: Tensor) -> Tensor:
    if model.is_contiguous():
        return tensor.contiguous()
    axes = sorted(range(model.dim()), key=model.stride, reverse=True)
    return tensor.permute(axes).contiguous().movedim(list(range(model.dim())), axes)
