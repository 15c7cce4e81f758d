"""The older vmap behind `is_grads_batched=True` and `vectorize=True`, which ignores vmap rules."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

from torch import Tensor

from .lookup import Missing, disproof, first_missing, private, sample

_FEATURE = "attention under is_grads_batched=True or vectorize=True"
_is_batched = private("torch._C._functorch.is_legacy_batchedtensor", _FEATURE)
_remove_axis = private("torch._remove_batch_dim", _FEATURE)
_add_axis = private("torch._add_batch_dim", _FEATURE)


def _hides_and_shows_the_first_axis() -> bool:
    rows = sample(3, 2)
    hidden = _add_axis(rows, 0, 1)
    unmapped = _remove_axis(hidden, 2, 5, 0)
    return (
        (_is_batched(rows), _is_batched(hidden), _is_batched(unmapped)) == (False, True, True)
        and (hidden.shape, unmapped.shape) == ((2,), (5, 2))
        and _remove_axis(hidden, 1, 0, 0).equal(rows)
    )


DISPATCH_KEY = "Batched"
UNAVAILABLE: Missing | None = first_missing(_is_batched, _remove_axis, _add_axis)
if UNAVAILABLE is None:
    UNAVAILABLE = disproof("torch._remove_batch_dim", _FEATURE, _hides_and_shows_the_first_axis)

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
