"""Sees the tangents that torch will hand to a Function's `jvp`, before it calls `forward`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .legacy_vmap import is_legacy_batched
from .lookup import first_missing, shortcut
from .transforms import innermost, tangent_of, transform_stack, unrecorded

_level_of = shortcut("torch._C._functorch.maybe_get_level")
_unwrapped = shortcut("torch._C._functorch.get_unwrapped")
_innermost_transform = shortcut("torch._C._functorch.peek_interpreter_stack")
_beneath_it = shortcut("torch._functorch.pyfunctorch.temporarily_pop_interpreter_stack")
_CAN_FORESEE = first_missing(_level_of, _unwrapped, _innermost_transform, _beneath_it) is None


def coming_tangents(tensors: Sequence[Tensor]) -> list[Tensor | None] | None:
    """Each tensor's tangent in the innermost forward mode, without torch.func's wrappers.

    None if there is no tangent, or if a vmap would change the tensors on their way to `forward`.
    """
    stack = transform_stack(with_idle=True)
    if not _CAN_FORESEE or not {"F", "R"}.issuperset(stack):
        return None
    with unrecorded():
        tangents = _tangents_beneath(len(stack) - len(stack.rstrip("R")), tensors)
    plain = [tangent if tangent is None else innermost(tangent) for tangent in tangents]
    present = [tangent for tangent in plain if tangent is not None]
    return plain if present and not any(map(is_legacy_batched, present)) else None


def _tangents_beneath(transforms: int, tensors: Sequence[Tensor]) -> list[Tensor | None]:
    if transforms == 0:
        return list(map(tangent_of, tensors))
    level = _innermost_transform().level()
    unwrapped = [_unwrapped(x) if _level_of(x) == level else x for x in tensors]
    with _beneath_it():
        return _tangents_beneath(transforms - 1, unwrapped)
