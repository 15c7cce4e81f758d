"""Which tile a program owns, and which tiles of the other side it visits.

Tokens are counted from the start of their sequence. Own token i can meet other token j when
low <= j - i <= high: the band. An interior tile has no hidden pair; an edge tile has some.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .. import operands
from .memory import load_rows

FAR = tl.constexpr(operands.FAR)
PLAN_HEADER = tl.constexpr(operands.PLAN_HEADER)


@triton.jit
def _sequence_of(
    tile: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """Sequence n has the tiles from offsets[n] // size + n on, which are always enough for it."""
    sequence = tl.full((), 0, tl.int32)
    last = sequences
    while sequence < last:
        middle = sequence + (last - sequence + 1) // 2
        begun = tl.load(offsets + middle) // size + middle <= tile
        sequence = tl.where(begun, middle, sequence)
        last = tl.where(begun, last, middle - 1)
    return sequence


@triton.jit
def _extent(
    offsets: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, ...]:
    start = tl.load(offsets + sequence)
    stop = tl.load(offsets + tl.minimum(sequence + 1, sequences))
    return start, tl.where(sequence < sequences, stop, end) - start


@triton.jit
def own_tile(program: tl.tensor, tiles: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    """Its number among the tiles of all sequences in the batch row."""
    tile = program % tiles
    if not BY_KEY:  # under a causal mask the longest loops then start first
        tile = tiles - 1 - tile
    return tile


@triton.jit
def locate(
    program: tl.tensor, tiles: tl.tensor, own_heads: tl.tensor, sequences: tl.tensor,
    own_tokens: tl.tensor, other_tokens: tl.tensor,
    own_offsets: tl.tensor, other_offsets: tl.tensor, size: tl.tensor, BY_KEY: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The program's batch row, sequence (counted over all rows), head and first token, then the
    start and length of that sequence on both sides. The grid has one axis, so no 65,535 limit."""
    tile = own_tile(program, tiles, BY_KEY)
    head = program // tiles % own_heads
    batch = (program // tiles // own_heads).to(tl.int64)
    if own_offsets is None:
        sequence = batch
        own_start, own_length = tl.full((), 0, tl.int32), own_tokens
        other_start, other_length = own_start, other_tokens
    else:
        # The tokens past the last offset are one more sequence, with nothing on the other side.
        row = batch * (sequences + 1)
        n = _sequence_of(tile, own_offsets + row, sequences, size)
        own_start, own_length = _extent(own_offsets + row, n, sequences, own_tokens)
        other_start, other_length = _extent(other_offsets + row, n, sequences, other_tokens)
        other_length = tl.where(n < sequences, other_length, 0)
        tile -= own_start // size + n
        sequence = batch * sequences + tl.minimum(n, sequences - 1)
    return batch, sequence, head, tile * size, own_start, own_length, other_start, other_length


@triton.jit
def band(
    sequence: tl.tensor, own_length: tl.tensor, other_length: tl.tensor,
    q_offsets: tl.tensor, q_offset: tl.tensor, ends_aligned: tl.tensor,
    before: tl.tensor, after: tl.tensor, BY_KEY: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """j - i on the diagonal, and the band's low and high, which lie `before` and `after` it."""
    if q_offsets is None:
        diagonal = q_offset.to(tl.int64)
    else:
        diagonal = tl.minimum(tl.maximum(tl.load(q_offsets + sequence), -FAR), FAR)
    if BY_KEY:
        diagonal = -diagonal
    diagonal += ends_aligned * (other_length - own_length)
    low = tl.minimum(tl.maximum(diagonal - before, -own_length), other_length)
    high = tl.minimum(tl.maximum(diagonal + after, -own_length), other_length)
    return diagonal, low.to(tl.int32), high.to(tl.int32)


@triton.jit
def reach(
    first: tl.tensor, own_length: tl.tensor, other_length: tl.tensor,
    low: tl.tensor, high: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The other side's tokens that the band joins to some own token, then the tiles that it joins
    wholly to every one, as two half-open ranges."""
    last = tl.minimum(first + OWN, own_length) - 1
    begin = tl.maximum(first + low, 0)
    end = tl.minimum(last + high + 1, other_length)
    any_pair = (first <= last) & (begin < end)
    begin, end = tl.where(any_pair, begin, 0), tl.where(any_pair, end, 0)
    inner_begin = tl.cdiv(tl.minimum(tl.maximum(last + low, begin), end), OTHER)
    inner_end = tl.minimum(tl.maximum(first + high + 1, 0), end) // OTHER
    return begin, end, inner_begin, tl.maximum(inner_begin, inner_end)


@triton.jit
def plan_row(
    batch: tl.tensor, head: tl.tensor, plan_sharing: tl.tensor, plan_heads: tl.tensor
) -> tl.tensor:
    """Which of the survey's (batch, head) rows serves this batch row and query head."""
    return (batch.to(tl.int32) // plan_sharing).to(tl.int64) * plan_heads + head % plan_heads


@triton.jit
def plan_entry(
    row: tl.tensor, tile: tl.tensor, tiles: tl.tensor,
    other_tokens: tl.tensor, other_size: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The first and last index of an own tile's entry in `plan`. An entry holds the two counts,
    the interior tiles after them, and the edge tiles from its end backwards."""
    width = tl.cdiv(other_tokens, other_size) + PLAN_HEADER
    entry = (row * tiles + tile) * width
    return entry, entry + width - 1


@triton.jit
def seen_rows(
    row: tl.tensor, own_tokens: tl.tensor, other_tokens: tl.tensor,
    own_start: tl.tensor, other_start: tl.tensor, BY_KEY: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Where the flags of a sequence's own and other tokens start. A row of `seen` flags the queries
    that take part, then the keys."""
    start = row * (own_tokens + other_tokens)
    if BY_KEY:
        own, other = start + other_tokens, start
    else:
        own, other = start, start + own_tokens
    return own + own_start, other + other_start


@triton.jit
def takes_part(
    seen: tl.tensor, flags: tl.tensor, first: tl.tensor, owned: tl.tensor,
    other_length: tl.tensor, low: tl.tensor, high: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Which own tokens meet any of the other side."""
    if seen is None:
        own = first + tl.arange(0, owned.shape[0])
        meets = tl.maximum(own + low, 0) <= tl.minimum(own + high, other_length - 1)
    else:
        meets = load_rows(seen, flags + first, owned) != 0
    return meets


@triton.jit
def planned_edges(plan: tl.tensor, entry: tl.tensor) -> tl.tensor:
    return tl.full((), 0, tl.int32) if plan is None else tl.load(plan + entry + 1)


@triton.jit
def tile_count(
    plan: tl.tensor, entry: tl.tensor, begin: tl.tensor, end: tl.tensor,
    inner_begin: tl.tensor, inner_end: tl.tensor, all_edges: tl.tensor,
    OTHER: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the interior or the edge tiles. With `all_edges`, the former count among the latter."""
    if plan is not None:
        interior = tl.load(plan + entry)
        every = interior + planned_edges(plan, entry)
    else:
        interior = inner_end - inner_begin
        every = tl.cdiv(end, OTHER) - begin // OTHER
    interior = tl.where(all_edges, 0, interior)
    return every - interior if EDGE else interior


@triton.jit
def nth_tile(
    n: tl.tensor, plan: tl.tensor, entry: tl.tensor, entry_last: tl.tensor, edges: tl.tensor,
    seen: tl.tensor, flags: tl.tensor, begin: tl.tensor, end: tl.tensor,
    inner_begin: tl.tensor, inner_end: tl.tensor, all_edges: tl.tensor,
    OTHER: tl.constexpr, EDGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The first token of the n-th interior or edge tile, and which of its tokens to read.

    A token that takes no part is never read: it may hold NaN, which a zero weight would spread.
    """
    if plan is not None:
        place = entry + PLAN_HEADER + n
        if EDGE:
            place = tl.where(n < edges, entry_last - n, place - edges)
        tile = tl.load(plan + place)
    elif EDGE:
        tile = begin // OTHER + n
        tile += tl.where((tile < inner_begin) | all_edges, 0, inner_end - inner_begin)
    else:
        tile = inner_begin + n
    token = tile * OTHER
    if EDGE:
        tokens = token + tl.arange(0, OTHER)
        valid = (tokens >= begin) & (tokens < end)
        if plan is not None:
            valid = load_rows(seen, flags + token, valid) != 0
    else:
        valid = tl.full((OTHER,), True, tl.int1)
    return token, valid
