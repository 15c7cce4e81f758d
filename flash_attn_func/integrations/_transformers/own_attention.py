"""Notices the layers that transformers builds under our name, but that never call our function."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain
from types import CodeType, FunctionType
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

import flash_attn_func

from ..._compat.bypass import warn_of_bypass

# Of a layer's class.
_ATTENTION = re.compile("Attention|Attn")
_LINEAR_KINDS = re.compile(
    "Deformable|Pooling|Local|Sparse|TransientGlobal|MixerGated|AudioAttention"
)
# Of the names in its code.
_OUR_MARK = "<ours>"
_REACHES_US = re.compile(f"ATTENTION_FUNCTIONS|get_interface|{_OUR_MARK}")
_ATTENDS = re.compile("softmax|scaled_dot_product_attention|attention_forward", re.IGNORECASE)

_SDPA_REMEDY = (
    'Load the model with attn_implementation="sdpa", and call flash_attn_func.replace_sdpa(model).'
)
_EAGER_REMEDY = (
    'Load the model with attn_implementation="eager" to accept that, or edit the layer to call '
    "flash_attn_func.scaled_dot_product_attention."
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


def warn_of_own_attention(name: str, model: PreTrainedModel) -> None:
    for owner, layer in _layers(model, model):
        layer_class: type = type(layer)
        config = getattr(layer, "config", owner.config)
        chosen = getattr(config, "_attn_implementation", owner.config._attn_implementation)
        if chosen == name and _has_own_attention(layer_class):
            calls_sdpa = "scaled_dot_product_attention" in _names_in_code(layer_class)
            warn_of_bypass(
                f'attn_implementation="{name}" has no effect on {layer_class.__name__}, which runs '
                "attention code of its own and may take quadratic memory. "
                f"{_SDPA_REMEDY if calls_sdpa and owner._supports_sdpa else _EAGER_REMEDY}"
            )


def _layers(
    owner: PreTrainedModel, module: nn.Module
) -> Iterator[tuple[PreTrainedModel, nn.Module]]:
    """Each layer with the innermost model around it, as the parts of a model choose separately."""
    for child in module.children():
        if isinstance(child, PreTrainedModel):
            yield from _layers(child, child)
        else:
            yield owner, child
            yield from _layers(owner, child)


@cache
def _has_own_attention(layer_class: type) -> bool:
    if not _ATTENTION.search(layer_class.__name__) or _LINEAR_KINDS.search(layer_class.__name__):
        return False
    names = _names_in_code(layer_class)
    return bool(_ATTENDS.search(names)) and not _REACHES_US.search(names)


def _names_in_code(layer_class: type) -> str:
    """The globals and attributes that its methods mention. torch's own layers do not count: models
    use nn.MultiheadAttention to pool with a single query."""
    mentions: dict[str, set[str]] = {}
    for base in reversed(layer_class.__mro__):
        if base.__module__.startswith("torch."):
            continue
        own = {
            name: _names_in_method(method)
            for name, member in vars(base).items()
            if inspect.isfunction(member) and inspect.isfunction(method := inspect.unwrap(member))
        }
        parents = {"super", *(parent.__name__ for parent in base.__mro__[1:])}
        inherited = set().union(*(names for names in own.values() if names & parents))
        for name, names in own.items():
            # A method hides the inherited one, unless its class calls that, as in super().forward.
            mentions[name] = names | mentions.get(name, set()) if name in inherited else names
    return " ".join(chain.from_iterable(mentions.values()))


def _names_in_method(method: FunctionType) -> set[str]:
    """With the real names of the classes that it knows by an alias, and a mark if it calls us."""
    names = _names_in(method.__code__)
    for value in [method.__globals__.get(name) for name in names]:
        if value is flash_attn_func or value is flash_attn_func.scaled_dot_product_attention:
            names.add(_OUR_MARK)
        elif inspect.isclass(value):
            names.add(value.__name__)
    return names


def _names_in(code: CodeType) -> set[str]:
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*map(_names_in, nested))
