"""Recognises transformers' stock mask functions, in time and memory linear in length.

A mask function maps (batch, head, query, key) indices to bools. Its structure is hidden in
closures, which Dynamo cannot open, and a few of its values prove nothing about the rest. So we
record its whole computation: each operation, its constants, and where each operand came from. It is
a stock function only if that record is the stock function's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils as stock

from ..._problem import UNBOUNDED
from ..._settings import run_inside
from ..._tracing.indices import checked_indices

MaskFunction = Callable[..., Any]

_BREAKS = "the count of tokens that do not continue their packed sequence in mask_function's tables"


class Pattern(NamedTuple):
    """A query sees the keys of its own segment from `left` before it to `right` after it."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    segments: Tensor | None = None  # (batch, keys); a query has that of the key at its position


class _Record(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []  # in the order of their first appearance
        self.operations: list[Any] = []
        self.operands: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.operations.append(func)
        self.operands.append(self.spell((args, tuple(kwargs.items()), result)))
        return result

    def spell(self, value: Any) -> str:
        if isinstance(value, (tuple, list)):
            return f"({','.join([self.spell(item) for item in value])})"
        if not isinstance(value, Tensor):
            return f"<{value}>"
        for number, tensor in enumerate(self.tensors):
            if tensor is value:
                return str(number)
        self.tensors.append(value)
        return str(len(self.tensors) - 1)

    def run(self, function: MaskFunction, rows: Tensor, positions: Tensor) -> Tensor:
        """Whether each position sees the one before it."""
        previous = torch.cat([positions[:1], positions[:-1]])
        indices = rows[:, None], rows[:1, None], positions[None], previous[None]
        self.spell(indices)
        result = run_inside(self, function, *indices)
        self.operands.append(self.spell(result))
        return result

    def is_like(self, other: _Record) -> bool:
        if " ".join(self.operands) != " ".join(other.operands):
            return False
        return all(a == b for a, b in zip(self.operations, other.operations, strict=True))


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

    given = _Record()
    sees_previous = given.run(function, rows, keys)
    zero, positions, texts = rows.new_zeros(1), rows.new_zeros(1, 1), rows.new_zeros(1, 1)
    for plain, left, right, is_chunked in _stock_functions(local_size, rows.new_zeros(1)):
        for is_packed in (False, True):
            known = _Record()
            known.run(packed(plain, positions, texts) if is_packed else plain, zero, zero)
            if not given.is_like(known):
                continue
            if not (is_packed or is_chunked):
                return Pattern(left, right)
            breaks = (~sees_previous).long()
            if is_packed:
                tables = [_counterpart(table, known, given) for table in (positions, texts)]
                breaks = breaks + _zero_if_in_order(keys, *tables)
            return Pattern(left, right, breaks.cumsum(-1))
    return None


def _stock_functions(size: int | None, zero: Tensor) -> list[tuple[MaskFunction, int, int, bool]]:
    """Each with its band's left and right, and whether it has chunks."""
    if size is None or size <= 0:
        return [
            (stock.causal_mask_function, UNBOUNDED, 0, False),
            (stock.bidirectional_mask_function, UNBOUNDED, UNBOUNDED, False),
        ]
    return [
        (stock.sliding_window_causal_mask_function(size), size - 1, 0, False),
        (stock.sliding_window_bidirectional_mask_function(size), size, size, False),
        (stock.chunked_causal_mask_function(size, zero), UNBOUNDED, 0, True),
    ]


def packed(function: MaskFunction, positions: Tensor, texts: Tensor) -> MaskFunction:
    if hasattr(stock, "remap_positions_for_packed_sequence"):  # transformers 5.17 lacks it
        function = stock.remap_positions_for_packed_sequence(function, positions)
    return stock.and_masks(function, stock.packed_sequence_mask_function(texts))


def _counterpart(table: Tensor, known: _Record, given: _Record) -> Any:
    for ours, theirs in zip(known.tensors, given.tensors, strict=True):
        if ours is table:
            return theirs
    return None


def _zero_if_in_order(keys: Tensor, positions: Tensor | None, texts: Tensor) -> Tensor:
    """The band is the same over indices if each text is one run, whose positions rise by one."""
    # `diff` would be one shorter, and make an export assume three tokens or more.
    previous = torch.maximum(keys - 1, keys[:1])
    steps = texts[:, keys] - texts[:, previous]
    is_wrong = steps < 0
    if positions is not None:
        rises = positions[:, keys] - positions[:, previous] == keys - previous
        is_wrong = is_wrong | ((steps == 0) & ~rises)
    return checked_indices(is_wrong.sum(), 1, _BREAKS)
