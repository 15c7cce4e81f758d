"""Notices the models that transformers builds under our name, but that never call our function."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import nn
from transformers import PreTrainedModel

from ..._compat.bypass import warn_of_bypass
from ..._torch_internals.modules import remove_hook
from ..._torch_internals.tracers import is_tracing

# The classes whose layers have called us. Not instances, since a compiled layer runs no Python.
_callers: WeakSet[type] = WeakSet()
_names: set[str] = set()  # under which we are registered

_SDPA_REMEDY = (
    'Load the model with attn_implementation="sdpa", and call flash_attn_func.replace_sdpa(model).'
)
_EAGER_REMEDY = (
    'Load the model with attn_implementation="eager". To use our kernels there, edit the layer to '
    "call flash_attn_func.scaled_dot_product_attention."
)


def explain_closed_lists(name: str, model: PreTrainedModel) -> None:
    """Some models look their layer's class up by the name, which would raise a bare KeyError."""
    if model.config._attn_implementation != name:
        return
    for model_class in type(model).__mro__:
        namespace = getattr(sys.modules.get(model_class.__module__), "__dict__", {})
        for variable, classes in list(namespace.items()):
            is_list = variable.endswith("ATTENTION_CLASSES") and isinstance(classes, dict)
            if is_list and "eager" in classes:
                classes.setdefault(name, partial(_refuse, name, classes))


def _refuse(name: str, classes: dict[str, Any], *args: object, **kwargs: object) -> NoReturn:
    raise ValueError(
        f'attn_implementation="{name}" cannot reach {classes["eager"].__name__}, which has '
        f"attention code of its own. {_SDPA_REMEDY if 'sdpa' in classes else _EAGER_REMEDY}"
    )


def noting_callers(attend: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(attend)
    def noting(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from ..._torch_internals.trace_time import run_while_tracing

            run_while_tracing(_note, type(module))
        else:
            _note(type(module))
        return attend(module, *args, **kwargs)

    return noting


def _note(caller: type) -> None:
    _callers.add(caller)


def watch_first_pass(model: PreTrainedModel, ours: Sequence[PreTrainedModel]) -> None:
    """`ours` are the parts that have chosen us, each of which may have attention code of its own.

    A part that declares no heads, such as a convolutional backbone, is not expected to attend.
    """
    for module in model.modules():
        remove_hook(module, _warn_unless_reached)
    watched = {x for x in ours if x is model or hasattr(x.config, "num_attention_heads")}
    for part in watched:
        _names.add(part.config._attn_implementation)
        if watched.intersection(part.modules()) == {part}:
            part.register_forward_hook(_warn_unless_reached)


def _warn_unless_reached(model: PreTrainedModel, *_: object) -> None:
    if is_tracing():
        return
    has_switched_away = model.config._attn_implementation not in _names
    if not has_switched_away and _callers.isdisjoint(map(type, model.modules())):
        warn_of_bypass(
            f'attn_implementation="{model.config._attn_implementation}" has no effect on '
            f"{type(model).__name__}, whose forward pass never called it. Attention code of its "
            "own may take quadratic memory. "
            f"{_SDPA_REMEDY if model._supports_sdpa else _EAGER_REMEDY}"
        )
    remove_hook(model, _warn_unless_reached)
