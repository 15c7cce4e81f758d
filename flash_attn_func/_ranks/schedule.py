"""The steps of a ring: which keys a rank sends and gets in each, and which queries see them.

A rank starts with its own keys. Then it gets those of the rank one place before it, two places
before it, and so on, straight from their owner. So keys that it cannot see are never sent. Every
pass of a call has the same steps, since dropout masks and rounding depend on them.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from .._problem import UNBOUNDED, Problem, round_up
from .deal import Deal, Span

# A rank holds the block in use, the next one, and the gradients of the last. With three parts to a
# slice, two ranks hold as much as any number do.
_PARTS = 3
# A part is worth the merge that follows it from about this many keys. The second is an estimate.
FEWEST_KEYS = {"cpu": 512, "accelerator": 8192}
_TILE_OF_KEYS = 128


class Ring(NamedTuple):
    checks_ranks: bool
    queries: Deal
    keys: Deal

    def fields(self) -> tuple[int, ...]:
        return int(self.checks_ranks), *self.queries.flat(), *self.keys.flat()

    @staticmethod
    def of(problem: Problem) -> Ring:
        checks_ranks, *lengths = problem.options.ring_fields
        half = len(lengths) // 2
        return Ring(bool(checks_ranks), *map(Deal.from_flat, (lengths[:half], lengths[half:])))

    def offset(self, problem: Problem) -> int:
        given = problem.options.q_offset
        return self.keys.total - self.queries.total if given is None else given


class Block(NamedTuple):
    """Keys of one rank, and the queries of another that see some of them."""

    keys: Span
    readers: tuple[Span, ...]


class Step(NamedTuple):
    owner: int  # the rank whose keys this one reads
    blocks: tuple[Block, ...]
    reader: int  # the rank that reads this one's
    lent: tuple[Span, ...]


class _Band(NamedTuple):
    """The query at position i sees at most the keys from i + first to i + last."""

    first: int
    last: int

    def block(self, queries: tuple[Span, ...], keys: Span) -> Block | None:
        end = keys.position + keys.length
        rows = [span.within(keys.position - self.last, end - self.first) for span in queries]
        readers = tuple(span for span in rows if span.length)
        if not (readers and keys.length):
            return None
        stop = readers[-1].position + readers[-1].length + self.last
        return Block(keys.within(readers[0].position + self.first, stop), readers)


def steps_of(problem: Problem, rank: int) -> tuple[Step, ...]:
    """The first reads this rank's own keys. Every rank of the ring has as many."""
    ring, options = Ring.of(problem), problem.options
    band, offset = _Band(-ring.queries.total, ring.keys.total), ring.offset(problem)
    if problem.layout.q_offsets is None:  # whose values are not read
        if options.window_left != UNBOUNDED:
            band = band._replace(first=offset - options.window_left)
        if options.window_right != UNBOUNDED:
            band = band._replace(last=offset + options.window_right)
    return _steps(ring, band, rank, FEWEST_KEYS["cpu" if problem.q.is_cpu else "accelerator"])


@lru_cache(maxsize=32)
def _steps(ring: Ring, band: _Band, rank: int, fewest_keys: int) -> tuple[Step, ...]:
    ranks, longest = len(ring.keys.early), max(ring.keys.flat())
    queries, keys = ([deal.spans(r) for r in range(ranks)] for deal in (ring.queries, ring.keys))
    part = max(fewest_keys, round_up(-(-longest // _PARTS), min(fewest_keys, _TILE_OF_KEYS)))

    def blocks(reader: int, owner: int, start: int, stop: int) -> tuple[Block, ...]:
        # A part of each chunk, so that under a causal mask all ranks have equal work in each step.
        parts = [span.within(span.position + start, span.position + stop) for span in keys[owner]]
        return tuple(filter(None, [band.block(queries[reader], span) for span in parts]))

    steps = [Step(rank, blocks(rank, rank, 0, longest), rank, ())]
    for shift in range(1, ranks):
        owner, reader = (rank - shift) % ranks, (rank + shift) % ranks
        for start in range(0, longest, part):
            read = [blocks(r, (r - shift) % ranks, start, start + part) for r in range(ranks)]
            if any(read):
                steps.append(Step(owner, read[rank], reader, tuple(x.keys for x in read[reader])))
    return tuple(steps)
