"""An attention mask linear in length, in the one form that transformers passes on untouched.

That form is a 4-D tensor. Its values cannot be read under vmap or compilation, so whatever selects
a kernel is held in its shape, which is (batch, band, length, fields):

    band     one of the constants below
    length   the queries' segments, the keys' segments, the query offset, and as many unused
             elements as the window reaches
    fields   which of the segments and the offset apply: another of the constants

Adding it to attention scores, as if it were a dense mask, fails to broadcast.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._problem import UNBOUNDED
from ..._torch_internals.tracers import is_jit_tracing, is_tracing

FULL, CAUSAL, CAUSAL_WINDOW, TWO_SIDED_WINDOW, LEFT_TO_THE_LAYER = range(1, 6)
# PADDING is SEGMENTS where every query has id 0, and every key 0 or -1.
NEITHER, SEGMENTS, PADDING, OFFSET, SEGMENTS_AND_OFFSET = range(1, 6)


def is_compact(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dtype is torch.int32 and mask.dim() == 4


def encode(
    shape: tuple[int, int, int],
    device: torch.device | str,
    window: tuple[int, int] | None,
    segments: tuple[Tensor, Tensor] | None = None,
    offset: Tensor | None = None,
    only_padding: bool = False,
) -> Tensor:
    """`shape` is (batch, queries, keys). A `window` of None is left to each layer."""
    batch, length_q, length_k = shape
    reach = 0
    if window is None:
        band = LEFT_TO_THE_LAYER
    # In a graph the comparison would become a guard on the lengths, or a constant.
    elif window[0] == UNBOUNDED or (not is_tracing() and window[0] >= length_q + length_k):
        band = CAUSAL if window[1] == 0 else FULL
    else:
        band, reach = CAUSAL_WINDOW if window[1] == 0 else TWO_SIDED_WINDOW, window[0]

    zero = torch.zeros((), dtype=torch.int32, device=device)
    if segments is None and offset is None:
        return zero.expand(batch, band, length_q + length_k + 1 + reach, NEITHER)
    parts = *(segments or (zero, zero)), zero if offset is None else offset, zero
    sizes = length_q, length_k, 1, reach
    row = torch.cat([p.int().expand(batch, n) for p, n in zip(parts, sizes, strict=True)], 1)
    if offset is not None:
        fields = OFFSET if segments is None else SEGMENTS_AND_OFFSET
    else:
        fields = PADDING if only_padding else SEGMENTS
    return row[:, None, :, None].expand(-1, band, -1, fields)


def decode(mask: Tensor, length_q: int, length_k: int, padding_as_mask: bool) -> dict[str, Any]:
    """Arguments for `flash_attn_func`. They lack a window_size if that is left to the layer."""
    _, band, length, fields = mask.shape
    reach = length - length_q - length_k - 1
    if is_jit_tracing():  # sizes are tensors there, and this one is the model's constant
        reach = int(reach)
    windowed = band in (CAUSAL_WINDOW, TWO_SIDED_WINDOW)
    is_known = band <= LEFT_TO_THE_LAYER and fields <= SEGMENTS_AND_OFFSET
    if not is_known or reach < 0 or (reach > 0 and not windowed):
        raise ValueError(
            f"attention_mask must be bool, floating point, or made by packed_attention_mask for "
            f"{length_q} queries and {length_k} keys, got int32 of shape {tuple(mask.shape)}"
        )
    options: dict[str, Any] = {}
    if band != LEFT_TO_THE_LAYER:
        left = reach if windowed else UNBOUNDED
        options["window_size"] = left, 0 if band in (CAUSAL, CAUSAL_WINDOW) else left
    keys = slice(length_q, length_q + length_k)
    if fields == PADDING and padding_as_mask:
        options["attn_mask"] = mask[:, :1, None, keys, 0] >= 0
    elif fields in (SEGMENTS, PADDING, SEGMENTS_AND_OFFSET):
        options["q_segment_ids"] = mask[:, 0, :length_q, 0]
        options["kv_segment_ids"] = mask[:, 0, keys, 0]
    if fields in (OFFSET, SEGMENTS_AND_OFFSET):
        options["q_offset"] = mask[:, 0, length_q + length_k, 0]
    return options
