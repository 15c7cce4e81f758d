"""Warns when attention's own derivatives show that a layer near it is about to get wrong ones.

This is for calls that nothing of ours has taken over. It sees only what feeds the attention, and
the norms of the modules that are running it.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_internals import (
    backward_will_reach,
    forward_mode_active,
    innermost,
    is_ordinary_type,
    transform_order,
    transform_stack,
    wrapped_layers,
)
from .._torch_internals.modules import CALL
from .._torch_internals.stack import first_argument, frames, is_forward
from .._torch_internals.tracers import is_tracing
from .._torch_internals.transforms import tangent_of
from .._warnings import warn_once
from .rules import FusedLayer

_NEAREST_NODES = 64  # a block's norm is closer than this, and the whole graph would take too long

_NORM = "BatchNorm or InstanceNorm"
_NORM_NODES = {
    "NativeLayerNormBackward0": "LayerNorm",
    "NativeBatchNormBackward0": _NORM,
    "CudnnBatchNormBackward0": _NORM,
    "MiopenBatchNormBackward0": _NORM,
}
_WEIGHT_NORM_NODES = {"WeightNormInterfaceBackward0": "weight norm"}
# The orders in which a norm is wrong however they are taken. Weight norm is in every higher one.
_WRONG_FOR_A_NORM = re.compile(".F|.{3,}")


def warn_at_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For the derivatives that are in sight when attention is called."""
    order = transform_order()
    if not (len(order) > 1 or forward_mode_active()) or "?" in order or is_tracing():
        return
    values = *args, *kwargs.values()
    tensors = [x for x in values if isinstance(x, Tensor) and is_ordinary_type(innermost(x))]
    if len(order) > 1:
        nodes = [layer.grad_fn for x in tensors for layer in wrapped_layers(x)]
        _warn_of_nodes(nodes, _wrong_nodes(order), lambda node: True)
        if _WRONG_FOR_A_NORM.fullmatch(order) and _runs_beside_a_layer_norm():
            _warn("LayerNorm")
    elif tensors and transform_stack()[-1:] in ("", "F") and torch.is_grad_enabled():
        tangent = tangent_of(tensors[0])
        node = None if tangent is None else innermost(tangent).grad_fn
        if node is not None and _runs_beside_a_layer_norm():
            node.register_prehook(lambda _: _warn("LayerNorm"))


def warn_in_backward(order: str, node: Any) -> None:
    """For a derivative that `node` is taking now."""
    _warn_of_nodes([node], _wrong_nodes(order), backward_will_reach)


def warn_in_mapped_backward(node: Any) -> None:
    """For a first backward pass. Under vmap, a norm's weight gradient has wrong derivatives."""
    if not torch.compiler.is_compiling() and re.search("[FR]V", transform_stack()):
        _warn_of_nodes([node], _NORM_NODES, _will_reach_weight)


def _wrong_nodes(order: str) -> dict[str, str]:
    return _WEIGHT_NORM_NODES | (_NORM_NODES if _WRONG_FOR_A_NORM.fullmatch(order) else {})


def _will_reach_weight(norm: Any) -> bool:
    weight, _ = norm.next_functions[1]
    return weight is not None and backward_will_reach(weight)


def _warn_of_nodes(
    starts: Iterable[Any], layers: dict[str, str], is_used: Callable[[Any], bool]
) -> None:
    for node in islice(_nearest(starts), _NEAREST_NODES):
        layer = layers.get(type(node).__name__)
        if layer is not None and getattr(node, "_saved_training", True) and is_used(node):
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


def _runs_beside_a_layer_norm() -> bool:
    """A module that has been taken over has a function of its own for its call."""
    return any(
        type(child).forward is nn.LayerNorm.forward and CALL not in vars(child)
        for module in _running_modules()
        for child in module.children()
    )


def _running_modules() -> Iterator[nn.Module]:
    owners = map(first_argument, filter(is_forward, frames()))
    return (owner for owner in owners if isinstance(owner, nn.Module))


def _warn(layer: str) -> None:
    warn_once(
        f"torch's {layer} has wrong higher derivatives, and one is being taken next to such a "
        "layer. Call flash_attn_func.exact_derivatives(model) first, or run the forward pass "
        "inside `with flash_attn_func.exact_derivatives():`."
    )
