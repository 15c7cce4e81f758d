"""What a jagged nested tensor knows of itself, and torch offers no public way to ask."""

from __future__ import annotations

from typing import Any

from .tracers import is_tracing


def ragged_axis(tensor: Any) -> int | None:
    """None for any other tensor, and on a torch that has moved this name."""
    return getattr(tensor, "_ragged_idx", None)


def structure_of(tensor: Any) -> dict[str, Any]:
    """What `nested_tensor_from_jagged` needs for another tensor of the same ragged size."""
    return {
        "offsets": tensor.offsets(),
        "lengths": tensor.lengths(),
        "jagged_dim": ragged_axis(tensor),
        "min_seqlen": getattr(tensor, "_maybe_min_seqlen", None),
        "max_seqlen": getattr(tensor, "_maybe_max_seqlen", None),
    }


def longest_length(tensor: Any, tokens: int) -> Any:
    """A bound on its sequences' lengths. As in torch's SDPA, finding it waits for a GPU once."""
    cached = getattr(tensor, "_maybe_max_seqlen", None)
    if cached is not None:
        return cached
    if is_tracing() or tensor.device.type in ("cpu", "meta") or tokens == 0:
        return tokens
    return getattr(tensor, "_max_seqlen", tokens)
