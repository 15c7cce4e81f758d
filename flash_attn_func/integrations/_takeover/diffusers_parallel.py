"""diffusers' context parallelism, whose Functions have no forward mode and cut a second graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._api.sequence_parallel import sequence_parallel_attn_func
from ..._distributed.exact import adapt, is_beyond_autograd
from ..._distributed.exact.linear import Context, Linear, Rules, Tensors, as_tuple, is_recorded
from ..._distributed.exact.refusals import without_second_derivative
from ..._distributed.exact.tangents import agree_on_tangents, inexact_among
from ..._torch_internals.interception import Override
from .model_modes import ModelLayers, ModelSdpa

_ATTENTION_PARAMETERS = (
    *("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"),
    *("return_lse", "forward_op", "backward_op", "config"),
)
_SDPA_OP = "_native_attention_forward_op"


def _needs_rules(args: Sequence[Any]) -> bool:
    """The overrides hold for the whole process, but a mode only for its thread."""
    if is_dynamo_compiling() or not ModelLayers.is_in_force():
        return False
    return is_beyond_autograd() or is_recorded(list(inexact_among(args)))


class _OnDenseTensors(Rules):
    def arguments(self, tensors: Tensors) -> list[Any]:
        return super().arguments(tuple([x.contiguous() for x in tensors]))


def _linear(tensor: int, group: int, function: Any, apply: Callable[..., Any]) -> Any:
    """For a gather or an exchange, given the positions of those two among its arguments."""

    def collective(*args: Any) -> Any:
        if not _needs_rules(args):
            return apply(*args)
        agree_on_tangents(function.__name__, list(inexact_among(args)), args[group])
        rules = _OnDenseTensors(function, args, [tensor])
        return Linear(rules.forward, rules.transpose)(args[tensor])[0]

    return collective


def _calls_sdpa(args: Sequence[Any]) -> bool:
    if len(args) != len(_ATTENTION_PARAMETERS):
        return False
    return getattr(args[_ATTENTION_PARAMETERS.index("forward_op")], "__name__", None) == _SDPA_OP


def _first_order_only(function: Any, apply: Callable[..., Any], args: Sequence[Any]) -> Any:
    result = apply(*args)
    if _needs_rules(args):
        advice = "use diffusers' native attention backend under replace_sdpa"
        without_second_derivative(function.__name__, as_tuple(result), advice)
    return result


def _ulysses(function: Any, apply: Callable[..., Any]) -> Callable[..., Any]:
    """Its `forward` is collectives around SDPA, each of which has every derivative in a mode."""

    def attend(*args: Any) -> Any:
        if _needs_rules(args) and _calls_sdpa(args):
            return function.forward(Context(), *args)
        return _first_order_only(function, apply, args)

    return attend


def _ring(function: Any, apply: Callable[..., Any]) -> Callable[..., Any]:
    """It needs an lse, which SDPA does not give, so diffusers has no ring for that backend."""

    def attend(*args: Any) -> Any:
        if is_dynamo_compiling() or not (ModelSdpa.is_in_force() and _calls_sdpa(args)):
            return _first_order_only(function, apply, args)
        return _our_ring(**dict(zip(_ATTENTION_PARAMETERS, args, strict=True)))

    return attend


def _our_ring(query: Tensor, key: Tensor, value: Tensor, config: Any, **options: Any) -> Tensor:
    if options["attn_mask"] is not None:
        raise NotImplementedError("diffusers' ring takes no attn_mask here; use ulysses_degree")
    return sequence_parallel_attn_func(
        *(query, key, value),
        dropout_p=options["dropout_p"],
        softmax_scale=options["scale"],
        causal=options["is_causal"],
        group=config.context_parallel_config._ring_mesh,
        strategy="ring",
    )


def _overrides(wraps: dict[str, Callable[..., Any]], module: Any) -> list[Override]:
    """Older releases of diffusers lack some of these Functions."""
    found = [(getattr(module, name), wrap) for name, wrap in wraps.items() if hasattr(module, name)]
    return [Override(function, "apply", partial(wrap, function)) for function, wrap in found]


_GATHERS: dict[str, Callable[..., Any]] = {
    "AllGatherFunction": partial(_linear, 0, 2),
    "AllGatherAnythingFunction": partial(_linear, 0, 2),
}
_ATTENTIONS: dict[str, Callable[..., Any]] = {
    "SeqAllToAllDim": partial(_linear, 1, 0),
    "TemplatedUlyssesAttention": _ulysses,
    "TemplatedUlyssesAnythingAttention": _ulysses,
    "TemplatedRingAttention": _ring,
    "TemplatedRingAnythingAttention": _ring,
}
adapt("diffusers.hooks.context_parallel", partial(_overrides, _GATHERS))
adapt("diffusers.models.attention_dispatch", partial(_overrides, _ATTENTIONS))
