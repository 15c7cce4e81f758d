"""Registers the attention functions with nnScaler, as leaves that it can partition."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import starmap
from typing import Any

import flash_attn_func

from .._distributed.axes import FLASH_FUNCTIONS, RESULTS, aligned, axes_table, bind, is_array_like

__all__ = ["register"]

_SDPA = "scaled_dot_product_attention"
_HEADS = ("heads", "kv_heads")


def register() -> None:
    """Call before `nnscaler.parallelize`. Calling it again changes nothing.

    Dense attention can then be split over the batch and the kv heads, and packed attention over
    the kv heads. Options that have a value for each batch row or head are split to match.
    `scaled_dot_product_attention` is split like the dense functions. With one kv head the query
    heads are split, and each part reads all of k and v.

    An option given as a list prevents a split along its axes, so pass a tensor. With
    `return_attn_probs=True` and dropout, nothing is split.

    Example:
        >>> register()  # doctest: +SKIP
        >>> model = nnscaler.parallelize(...)  # doctest: +SKIP
    """
    from nnscaler.graph.parser.register import CustomizedOps, register_op

    for name in (*FLASH_FUNCTIONS, _SDPA):
        function, signature = getattr(flash_attn_func, name), f"flash_attn_func.{name}"
        if not CustomizedOps.exist(signature):
            register_op(partial(_annotation, function))(function)
            create = CustomizedOps.kOpMap[signature]
            CustomizedOps.kOpMap[signature] = partial(_create_by_position, function, create)


def _create_by_position(
    function: Callable[..., Any], create: Any, /, *args: Any, signature: str, **kwargs: Any
) -> Any:
    """nnScaler splits only the tensors that it annotates by position, and fills in no defaults."""
    return create(*bind(function, args, kwargs).values(), signature=signature)


def _annotation(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """For example "batch queries^ (heads 4) dim^, batch keys^ heads dim^, ..., ?, ? -> ...".

    A bare name can be split, one with ^ and a number cannot, and ? is any other argument.
    """
    from nnscaler.ir.cten import IRObject, IRTensor

    arguments = bind(function, args, kwargs)
    table = axes_table(function.__name__, arguments)
    tensors = {
        name: dict(zip(aligned(table[name], len(value.shape)), value.shape, strict=True))
        for name, value in arguments.items()
        if name in table and isinstance(value, IRTensor)
    }
    values = {
        name: value.value if isinstance(value, IRObject) else value
        for name, value in arguments.items()
        if name not in tensors
    }
    returned = 3 if values.get("return_attn_probs") else 2 if values.get("return_lse") else 1

    # Neither a list nor S_dmask, whose padded size has no name, can be split.
    splittable = {"batch", "heads"}
    for name, value in values.items():
        if name in table and is_array_like(value):
            splittable -= set(table[name])
    if returned == 3 and values["dropout_p"]:
        splittable.clear()

    full: dict[str, int] = {}
    for sizes in tensors.values():
        full |= {axis: size for axis, size in sizes.items() if full.get(axis, 1) == 1}
    if full.get("heads", 1) == 1 and "kv_heads" in full:  # a lone query head is broadcast
        full["heads"] = full["kv_heads"]
    for name in RESULTS[: min(returned, 2)]:
        tensors[name] = {axis: full[axis] for axis in table[name] if axis in full}
    groups = math.gcd(
        *(
            size
            for sizes in tensors.values()
            for axis, size in sizes.items()
            if axis in _HEADS and size != 1
        )
    )

    def label(axis: str, size: int) -> str:
        if size == 1:  # broadcast, so every part gets all of it
            return "1"
        name = "heads" if axis in _HEADS else axis
        name += "" if name in splittable else "^"
        return f"({name} {size // groups})" if axis in _HEADS and size != groups else name

    def shapes(names: Iterable[str]) -> str:
        return ", ".join(
            " ".join(starmap(label, tensors[name].items())) if name in tensors else "?"
            for name in names
        )

    return f"{shapes(arguments)} -> {shapes(RESULTS[:returned])}"
