"""The inference fast path of torch's attention layers, which any mode turns off."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

LAYERS_WITH_A_FAST_PATH = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


def has_nested_query(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """nn.MultiheadAttention takes one only on its fast path."""
    query = args[0] if args else kwargs.get("query")
    return isinstance(query, Tensor) and query.is_nested


def leave_when_compiled(
    module: nn.MultiheadAttention, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook, since Dynamo overlooks a mode there.

    The attention's fast path needs its query to be its key, and that of the layer around it needs
    there to be no hook.
    """
    if (
        module.training
        or not torch.compiler.is_dynamo_compiling()
        or has_nested_query(args, kwargs)
    ):
        return args, kwargs
    if args:
        return (args[0].view_as(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "query": kwargs["query"].view_as(kwargs["query"])}
