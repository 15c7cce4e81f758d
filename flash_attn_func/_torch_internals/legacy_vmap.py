"""The older vmap behind `is_grads_batched=True` and `vectorize=True`, which ignores vmap rules."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

from torch import Tensor

from .lookup import Missing, first_missing, private

_FEATURE = "attention under is_grads_batched=True or vectorize=True"
_is_batched = private("torch._C._functorch.is_legacy_batchedtensor", _FEATURE)
_remove_axis = private("torch._remove_batch_dim", _FEATURE)
_add_axis = private("torch._add_batch_dim", _FEATURE)

DISPATCH_KEY = "Batched"
UNAVAILABLE: Missing | None = first_missing(_is_batched, _remove_axis, _add_axis)

is_legacy_batched: Callable[[Tensor], bool] = (
    _is_batched if UNAVAILABLE is None else lambda tensor: False
)


def unbatched(tensor: Tensor, level: int) -> Tensor | None:
    """The tensor with that level's axis first, or None if the level does not map it."""
    if not is_legacy_batched(tensor):
        return None
    # torch gives an unmapped tensor an axis of the size asked for, and a mapped one its own.
    empty, single = (_remove_axis(tensor, level, size, 0) for size in (0, 1))
    return single if len(empty) == len(single) else None


def innermost_level(tensor: Tensor) -> int:
    """0 for a tensor that is not batched."""
    for level in count(1):
        if not is_legacy_batched(tensor):
            break
        peeled = unbatched(tensor, level)
        tensor = tensor if peeled is None else peeled
    return level - 1


def batched(tensor: Tensor, level: int) -> Tensor:
    """Hide the first axis as that level's."""
    return _add_axis(tensor, 0, level)
