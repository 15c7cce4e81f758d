"""Warns when attention's own derivatives show that a layer near it is about to get wrong ones.

This is for calls that nothing of ours has taken over. It sees only what feeds the attention, and
the norms of the modules that are running it.
"""

from __future__ import annotations

import inspect
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_internals import backward_will_reach, transform_order, transform_stack, wrapped_layers
from .._torch_internals.modules import CALL
from .._warnings import warn_once
from .rules import FusedLayer

_NEAREST_NODES = 64  # a block's norm is closer than this, and the whole graph would take too long

_NORM_IS_WRONG = re.compile(".F|.{3,}")
_BATCH_NORM = "BatchNorm or InstanceNorm", _NORM_IS_WRONG
# By graph node: the layer, and the orders in which torch gives a wrong number for it.
_NODES = {
    "NativeLayerNormBackward0": ("LayerNorm", _NORM_IS_WRONG),
    "NativeBatchNormBackward0": _BATCH_NORM,
    "CudnnBatchNormBackward0": _BATCH_NORM,
    "MiopenBatchNormBackward0": _BATCH_NORM,
    "WeightNormInterfaceBackward0": ("weight norm", re.compile(".{2,}")),
}


def warn_at_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For the derivatives that torch.func has announced."""
    order = transform_order()
    if len(order) < 2 or "?" in order or torch.compiler.is_compiling():
        return
    values = *args, *kwargs.values()
    tensors = [layer for x in values if isinstance(x, Tensor) for layer in wrapped_layers(x)]
    _warn_of_nodes(order, _nearest([x.grad_fn for x in tensors]))
    if _NORM_IS_WRONG.fullmatch(order):
        for module in _running_modules():
            # A module that has been taken over has a function of its own for its call.
            if any(isinstance(x, nn.LayerNorm) and CALL not in vars(x) for x in module.children()):
                _warn("LayerNorm")


def warn_in_backward(order: str, node: Any) -> None:
    """For a derivative that `node` is taking now."""
    _warn_of_nodes(order, _nearest([node]), backward_will_reach)


def warn_in_mapped_backward(node: Any) -> None:
    """For a first backward pass. Under vmap, a norm's weight gradient has wrong derivatives."""
    if not torch.compiler.is_compiling() and re.search("[FR]V", transform_stack()):
        _warn_of_nodes("RRR", _nearest([node]), _will_reach_weight)


def _will_reach_weight(norm: Any) -> bool:
    weight, _ = norm.next_functions[1]
    return weight is not None and backward_will_reach(weight)


def _warn_of_nodes(
    order: str, nodes: Iterable[Any], is_used: Callable[[Any], bool] = lambda node: True
) -> None:
    for node in islice(nodes, _NEAREST_NODES):
        if (found := _NODES.get(type(node).__name__)) is not None:
            layer, wrong_orders = found
            is_training = getattr(node, "_saved_training", True)
            if wrong_orders.fullmatch(order) and is_training and is_used(node):
                _warn(layer)


def _nearest(starts: Iterable[Any]) -> Iterator[Any]:
    waiting, seen = deque(starts), {None}
    while waiting:
        if (node := waiting.popleft()) not in seen:
            seen.add(node)
            yield node
            # The first edge of an exact layer leads to torch's node, which only a last pass runs.
            first = int(FusedLayer.__name__ in type(node).__name__)
            waiting.extend(earlier for earlier, _ in node.next_functions[first:])


def _running_modules() -> Iterator[nn.Module]:
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(module, nn.Module):
            yield module
        frame = frame.f_back


def _warn(layer: str) -> None:
    warn_once(
        f"torch's {layer} has wrong higher derivatives, and one is being taken through it here. "
        "Call flash_attn_func.exact_derivatives(model) first, or run the forward pass inside "
        "`with flash_attn_func.exact_derivatives():`."
    )
