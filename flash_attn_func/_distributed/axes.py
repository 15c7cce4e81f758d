"""What each axis of the public functions' tensors means, for the tools that partition a call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

Axes = tuple[str, ...]

_DENSE: dict[str, Axes] = {
    "q": ("batch", "queries", "heads", "dim"),
    "k": ("batch", "keys", "kv_heads", "dim"),
    "v": ("batch", "keys", "kv_heads", "v_dim"),
    "kv": ("batch", "keys", "pair", "kv_heads", "v_dim"),
    "qkv": ("batch", "queries", "triple", "heads", "v_dim"),
    "softmax_scale": (),
    "alibi_slopes": ("batch", "heads"),
    "attn_mask": ("batch", "heads", "queries", "keys"),
    "q_segment_ids": ("batch", "queries"),
    "kv_segment_ids": ("batch", "keys"),
    "q_offset": ("batch",),
    "sinks": ("heads",),
    "out": ("batch", "queries", "heads", "v_dim"),
    "lse": ("batch", "heads", "queries"),
    "S_dmask": ("batch", "heads", "padded_queries", "padded_keys"),
}
# Packed input has no batch to cut: where a sequence starts is known only from tensor values.
_PACKED: dict[str, Axes] = {
    **{name: _DENSE[name][1:] for name in ("q", "k", "v", "kv", "qkv", "out", "lse")},
    "cu_seqlens": ("bounds",),
    "cu_seqlens_q": ("bounds",),
    "cu_seqlens_k": ("bounds",),
    "softmax_scale": (),
    "alibi_slopes": ("sequences", "heads"),
    "block_table": ("sequences", "pages"),
    "q_offset": ("sequences",),
    "sinks": ("heads",),
    "S_dmask": ("sequences", *_DENSE["S_dmask"][1:]),
}

FLASH_FUNCTIONS = tuple(
    f"flash_attn_{layout}{packing}func"
    for layout in ("", "varlen_")
    for packing in ("", "kvpacked_", "qkvpacked_")
)
RESULTS = ("out", "lse", "S_dmask")

_signature = cache(inspect.signature)


def bind(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call by name, in the signature's order and with defaults filled in."""
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def axes_table(function_name: str, arguments: Mapping[str, Any]) -> dict[str, Axes]:
    """The axes of each tensor argument and result, in their fullest form.

    Any function but the six is taken to have the layout of `scaled_dot_product_attention`.
    """
    if function_name in FLASH_FUNCTIONS:
        return _PACKED if "varlen" in function_name else _DENSE
    rank = max(len(getattr(arguments[name], "shape", ())) for name in ("query", "key", "value"))
    leading = ("batch", *(f"batch_{i}" for i in range(1, rank - 3))) if rank > 3 else ()
    return {
        "query": (*leading, "heads", "queries", "dim"),
        "key": (*leading, "kv_heads", "keys", "dim"),
        "value": (*leading, "kv_heads", "keys", "v_dim"),
        **dict.fromkeys(("attn_mask", "mask"), (*leading, "heads", "queries", "keys")),
        "scale": (),
        "out": (*leading, "heads", "queries", "v_dim"),
    }


def aligned(axes: Axes, rank: int) -> Axes:
    """The axes of a tensor of this rank. As in broadcasting, they match from the last."""
    extra = tuple(f"extra_{i}" for i in range(rank - len(axes)))
    return (extra + axes)[len(extra) + len(axes) - rank :]


def is_array_like(value: object) -> bool:
    """Whether an option that is no tensor has axes all the same."""
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
