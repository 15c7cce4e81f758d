"""Tells a model's layers whether its caller's `position_ids` may mark packed texts.

A layer cannot tell the caller's positions from those that the model counts itself, unless it reads
them, which waits for a GPU. Taking all for packed would cost every step the flash kernels. Some
models also keep the positions from their layers. So a hook hands them down with the other keywords.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..._torch_internals import is_vmapped
from ..._torch_internals.modules import remove_forward_pre_hook

# Its value is the type of the model that was called, and the positions or None.
_KEYWORD = "func_attention_positions"


def set_hook(model: PreTrainedModel, is_wanted: bool) -> None:
    remove_forward_pre_hook(model, _hand_down)
    if is_wanted and _parameters(type(model)):
        model.register_forward_pre_hook(_hand_down, with_kwargs=True)


@torch.compiler.assume_constant_result
def _parameters(kind: type[nn.Module]) -> tuple[str, ...]:
    return _parameters_if_suited(kind.forward)


@cache
def _parameters_if_suited(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Only transformers' own models are known to pass on the keywords that they do not know."""
    parameters = inspect.signature(forward).parameters
    is_suited = (
        str(getattr(forward, "__module__", None)).startswith("transformers.")
        and "position_ids" in parameters
        and any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    )
    return tuple(parameters)[1:] if is_suited else ()


def _hand_down(
    model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    kwargs = dict(kwargs)
    _, outer = kwargs.pop(_KEYWORD, (None, None))
    names = _parameters(type(model))  # its forward may have been replaced
    by_position = {name: args[i] for i, name in enumerate(names[: len(args)])}
    given = {**by_position, **kwargs}
    positions: Any = given.get("position_ids")
    mask = given.get("attention_mask")
    if not names or not (positions is None or _is_a_table(positions)):
        return args, kwargs  # the layers judge by what reaches them
    # As in transformers, a mask decides alone, unless it only marks the padding of a single row.
    if outer is None and mask is not None and not (_is_a_table(mask) and mask.shape[0] == 1):
        positions = None
    is_mapped = (
        positions is not None and not torch.compiler.is_dynamo_compiling() and is_vmapped(positions)
    )
    # Without a mask, transformers would branch on their values.
    if (
        is_mapped
        and mask is None
        and positions.shape[0] == 1
        and "attention_mask" not in by_position
    ):
        kwargs["attention_mask"] = torch.ones(positions.shape, device=positions.device).bool()
    return args, {**kwargs, _KEYWORD: (model.config.model_type, positions)}


def _is_a_table(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2


def positions_of_texts(
    module: nn.Module, kwargs: dict[str, Any], mask_decides: bool
) -> Tensor | None:
    """The positions that may mark packed texts in this layer.

    A model also hands its keywords to parts of other types, such as an image encoder.
    """
    model_type, positions = kwargs.get(_KEYWORD, ("", None))
    if model_type and model_type == getattr(getattr(module, "config", None), "model_type", None):
        return positions
    positions = kwargs.get("position_ids")
    return positions if _is_a_table(positions) and not mask_decides else None
