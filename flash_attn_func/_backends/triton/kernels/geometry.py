"""Which tile a program owns, and which tiles of the other side it visits.

Tokens are counted from the start of their sequence. Own token i can meet other token j when
low <= j - i <= high: the band. An interior tile has no hidden pair; an edge tile has some.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .. import arguments
from ..arguments import Pairs, Plan, Tiling, Tokens
from .memory import Rows, load_rows

FAR = tl.constexpr(arguments.FAR)
PLAN_HEADER = tl.constexpr(arguments.PLAN_HEADER)


class Own(NamedTuple):
    """A program's tile, and the start and length of its sequence on both sides."""

    batch: tl.tensor
    sequence: tl.tensor  # counted over all batch rows
    head: tl.tensor
    number: tl.tensor  # among the tiles of all sequences in the batch row
    first: tl.tensor  # token
    start: tl.tensor
    length: tl.tensor
    other_start: tl.tensor
    other_length: tl.tensor


class Band(NamedTuple):
    diagonal: tl.tensor  # j - i there
    low: tl.tensor
    high: tl.tensor
    begin: tl.tensor  # the other side's tokens that it joins to some own token
    end: tl.tensor
    inner_begin: tl.tensor  # the tiles that it joins wholly to every one
    inner_end: tl.tensor


class Route(NamedTuple):
    """One query head's way through the other side."""

    own: Own
    band: Band
    head: tl.tensor
    all_edges: tl.tensor  # whether interior tiles count as edge tiles
    entry: tl.tensor  # the first and last index of its entry in the plan
    entry_last: tl.tensor
    edges: tl.tensor  # in that entry
    own_flags: tl.tensor  # where its sequence's flags start in `seen`
    other_flags: tl.tensor


class Tile(NamedTuple):
    """The pairs of the own tile with one of the other side, for one query head."""

    own: Own
    band: Band
    head: tl.tensor
    token: tl.tensor  # the other side's first
    valid: tl.tensor  # which of its tokens to read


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
def locate(
    program: tl.tensor,
    tiles: tl.tensor,
    heads: tl.tensor,
    size: tl.tensor,
    tokens: Tokens,
    IN_ORDER: tl.constexpr,
) -> Own:
    """The grid has one axis, so no 65,535 limit. Queries are not taken IN_ORDER, so that under a
    causal mask the longest loops start first."""
    number = program % tiles
    if not IN_ORDER:
        number = tiles - 1 - number
    head = program // tiles % heads
    batch = (program // tiles // heads).to(tl.int64)
    if tokens.own_offsets is None:
        sequence, first = batch, number * size
        start, length = tl.full((), 0, tl.int32), tokens.own
        other_start, other_length = start, tokens.other
    else:
        # The tokens past the last offset are one more sequence, with nothing on the other side.
        sequences = tokens.sequences
        row = batch * (sequences + 1)
        n = _sequence_of(number, tokens.own_offsets + row, sequences, size)
        start, length = _extent(tokens.own_offsets + row, n, sequences, tokens.own)
        other_start, other_length = _extent(tokens.other_offsets + row, n, sequences, tokens.other)
        other_length = tl.where(n < sequences, other_length, 0)
        first = (number - (start // size + n)) * size
        sequence = batch * sequences + tl.minimum(n, sequences - 1)
    return Own(batch, sequence, head, number, first, start, length, other_start, other_length)


@triton.jit
def own_rows(own: Own, head: tl.tensor, OWN: tl.constexpr) -> Rows:
    return Rows(own.batch, own.start + own.first, head, own.first + tl.arange(0, OWN) < own.length)


@triton.jit
def other_rows(tile: Tile, head: tl.tensor) -> Rows:
    return Rows(tile.own.batch, tile.own.other_start + tile.token, head, tile.valid)


@triton.jit
def band_of(own: Own, pairs: Pairs, OWN: tl.constexpr, OTHER: tl.constexpr) -> Band:
    if pairs.q_offsets is None:
        diagonal = pairs.q_offset.to(tl.int64)
    else:
        diagonal = tl.minimum(tl.maximum(tl.load(pairs.q_offsets + own.sequence), -FAR), FAR)
    if pairs.BY_KEY:
        diagonal = -diagonal
    diagonal += pairs.ends_aligned * (own.other_length - own.length)
    low = tl.minimum(tl.maximum(diagonal - pairs.before, -own.length), own.other_length)
    high = tl.minimum(tl.maximum(diagonal + pairs.after, -own.length), own.other_length)
    low, high = low.to(tl.int32), high.to(tl.int32)

    last = tl.minimum(own.first + OWN, own.length) - 1
    begin = tl.maximum(own.first + low, 0)
    end = tl.minimum(last + high + 1, own.other_length)
    any_pair = (own.first <= last) & (begin < end)
    begin, end = tl.where(any_pair, begin, 0), tl.where(any_pair, end, 0)
    inner_begin = tl.cdiv(tl.minimum(tl.maximum(last + low, begin), end), OTHER)
    inner_end = tl.minimum(tl.maximum(own.first + high + 1, 0), end) // OTHER
    return Band(diagonal, low, high, begin, end, inner_begin, tl.maximum(inner_begin, inner_end))


@triton.jit
def plan_entry(
    row: tl.tensor, own: Own, tiles: tl.tensor, tokens: Tokens, other_size: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The first and last index of an own tile's entry in a plan. An entry holds the two counts,
    the interior tiles after them, and the edge tiles from its end backwards."""
    width = tl.cdiv(tokens.other, other_size) + PLAN_HEADER
    entry = (row * tiles + own.number) * width
    return entry, entry + width - 1


@triton.jit
def seen_rows(row: tl.tensor, own: Own, pairs: Pairs) -> tuple[tl.tensor, ...]:
    """Where the flags of a sequence's own and other tokens start. A row of `seen` flags the queries
    that take part, then the keys."""
    start = row * (pairs.tokens.own + pairs.tokens.other)
    if pairs.BY_KEY:
        own_flags, other_flags = start + pairs.tokens.other, start
    else:
        own_flags, other_flags = start, start + pairs.tokens.own
    return own_flags + own.start, other_flags + own.other_start


@triton.jit
def route_of(
    own: Own, band: Band, head: tl.tensor, all_edges: tl.tensor, pairs: Pairs, tiling: Tiling
) -> Route:
    if tiling.plan.entries is None:
        edges = tl.full((), 0, tl.int32)
        entry, entry_last, own_flags, other_flags = edges, edges, edges, edges
    else:
        batch_row = (own.batch.to(tl.int32) // tiling.plan.sharing).to(tl.int64)
        row = batch_row * tiling.plan.heads + head % tiling.plan.heads
        entry, entry_last = plan_entry(row, own, tiling.tiles, pairs.tokens, tiling.OTHER)
        edges = tl.load(tiling.plan.entries + entry + 1)
        own_flags, other_flags = seen_rows(row, own, pairs)
    return Route(own, band, head, all_edges, entry, entry_last, edges, own_flags, other_flags)


@triton.jit
def takes_part(route: Route, owned: tl.tensor, plan: Plan) -> tl.tensor:
    """Which own tokens meet any of the other side."""
    own, band = route.own, route.band
    if plan.seen is None:
        i = own.first + tl.arange(0, owned.shape[0])
        meets = tl.maximum(i + band.low, 0) <= tl.minimum(i + band.high, own.other_length - 1)
    else:
        meets = load_rows(plan.seen, route.own_flags + own.first, owned) != 0
    return meets


@triton.jit
def tile_count(route: Route, tiling: Tiling, EDGE: tl.constexpr) -> tl.tensor:
    """Of the interior or the edge tiles."""
    band = route.band
    if tiling.plan.entries is not None:
        interior = tl.load(tiling.plan.entries + route.entry)
        every = interior + route.edges
    else:
        interior = band.inner_end - band.inner_begin
        every = tl.cdiv(band.end, tiling.OTHER) - band.begin // tiling.OTHER
    interior = tl.where(route.all_edges, 0, interior)
    return every - interior if EDGE else interior


@triton.jit
def nth_tile(n: tl.tensor, route: Route, tiling: Tiling, EDGE: tl.constexpr) -> Tile:
    """Of the interior or the edge tiles.

    A token that takes no part is never read: it may hold NaN, which a zero weight would spread.
    """
    band = route.band
    if tiling.plan.entries is not None:
        place = route.entry + PLAN_HEADER + n
        if EDGE:
            place = tl.where(n < route.edges, route.entry_last - n, place - route.edges)
        number = tl.load(tiling.plan.entries + place)
    elif EDGE:
        number = band.begin // tiling.OTHER + n
        is_before = (number < band.inner_begin) | route.all_edges
        number += tl.where(is_before, 0, band.inner_end - band.inner_begin)
    else:
        number = band.inner_begin + n
    token = number * tiling.OTHER
    if EDGE:
        j = token + tl.arange(0, tiling.OTHER)
        valid = (j >= band.begin) & (j < band.end)
        if tiling.plan.seen is not None:
            valid = load_rows(tiling.plan.seen, route.other_flags + token, valid) != 0
    else:
        valid = tl.full((tiling.OTHER,), True, tl.int1)
    return Tile(route.own, band, route.head, token, valid)
