"""Recognises transformers' stock mask functions, in time and memory linear in length.

A mask function maps (batch, head, query, key) indices to bools. Its structure is hidden in
closures, which Dynamo cannot open, and a few of its values prove nothing about the rest. So it is
identified by the tensor operations that it runs, compared with those of each stock function.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils as stock

from ..._problem import UNBOUNDED

MaskFunction = Callable[..., Any]


class Pattern(NamedTuple):
    """A query sees the keys of its own segment from `left` before it to `right` after it."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    segments: Tensor | None = None  # (batch, keys); a query has that of the key at its position


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations.append(func.__name__)
        return func(*args, **(kwargs or {}))


def _probe(function: MaskFunction, rows: Tensor, positions: Tensor) -> tuple[str, Tensor]:
    """The operations that it runs, and whether each position sees the one before it."""
    previous = torch.cat([positions[:1], positions[:-1]])
    indices = rows[:, None], rows[:1, None], positions[None], previous[None]
    recorder = _Recorder()
    with recorder:
        sees_previous = function(*indices)
    return " ".join(recorder.operations), sees_previous


def read_pattern(
    function: MaskFunction, local_size: int | None, rows: Tensor, keys: Tensor
) -> Pattern | None:
    """None unless it is a stock function.

    `local_size` is its window or chunk size, `rows` the batch indices and `keys` the positions.
    """
    if function is stock.causal_mask_function:
        return Pattern(right=0)
    if function is stock.bidirectional_mask_function:
        return Pattern()

    zero = rows.new_zeros(1)
    # (function, left, right, whether it has segments)
    candidates: list[tuple[MaskFunction, int, int, bool]] = [
        (stock.causal_mask_function, UNBOUNDED, 0, False),
        (stock.bidirectional_mask_function, UNBOUNDED, UNBOUNDED, False),
    ]
    if local_size is not None and local_size > 0:
        size = local_size
        candidates = [
            (stock.sliding_window_causal_mask_function(size), size - 1, 0, False),
            (stock.sliding_window_bidirectional_mask_function(size), size, size, False),
            (stock.chunked_causal_mask_function(size, zero), UNBOUNDED, 0, True),
        ]
    candidates += [(_packed(f, zero[None]), left, right, True) for f, left, right, _ in candidates]

    operations, sees_previous = _probe(function, rows, keys)
    for candidate, left, right, segmented in candidates:
        if operations and operations == _probe(candidate, zero, zero)[0]:
            return Pattern(left, right, (~sees_previous).cumsum(-1) if segmented else None)
    return None


def _packed(function: MaskFunction, table: Tensor) -> MaskFunction:
    """Positions rise by one within a packed sequence, so the band is the same over indices."""
    return stock.and_masks(
        stock.remap_positions_for_packed_sequence(function, table),
        stock.packed_sequence_mask_function(table),
    )
