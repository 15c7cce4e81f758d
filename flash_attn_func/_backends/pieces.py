"""Runs packed or segmented input as dense batches, one for each shape of sequence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .._problem import (
    ROLES,
    UNBOUNDED,
    Layout,
    Problem,
    Provenance,
    Results,
    accumulation_dtype,
    compact,
    may_share_rows,
    present,
)
from .pairs import EVERYTHING, cut

_GATHERED_ELEMENTS = 2**20  # on the CPU, a gathered batch should stay in cache
_GATHERED_MASK = 2**22  # elements
_WIDEST_SHARED_BAND = 1024  # keys by which batch rows' windows may differ and still run together


class _Piece(NamedTuple):
    """A run of queries and the run of keys that they attend to, within one batch row."""

    row: int
    sequence: int
    q_start: int
    k_start: int
    queries: int
    keys: int
    offset: int


def run_in_pieces(problem: Problem, run_dense: Callable[[Problem], Results]) -> Results:
    pieces = _find_pieces(problem)
    if pieces is None:
        return run_dense(problem)
    results = problem.blank_results()
    if not problem.cotangents:  # with lse stored token by token, pieces write it as they do out
        results["lse"] = results["lse"].mT.contiguous().mT
    summed = {name: t.dtype for name, t in results.items() if may_share_rows(name)}
    for name, dtype in summed.items():  # a broadcast mask or a captured tensor sums many pieces
        wide = torch.promote_types(dtype, accumulation_dtype(problem.q.dtype))
        results[name] = results[name].to(wide)
    flat = _tokens_first(problem)
    for group in _groups(problem, pieces):
        group.store(results, run_dense(group.select(flat)))
    return results | {name: results[name].to(dtype) for name, dtype in summed.items()}


def each_sequence(problem: Problem) -> Iterator[tuple[int, int, Problem]]:
    """The batch row, the index and the dense problem of each non-empty packed sequence."""
    flat = _tokens_first(problem)
    for piece in _sequences(problem):
        if piece.queries and piece.keys:
            yield piece.row, piece.sequence, _Group(problem, [piece]).select(flat)


def _find_pieces(problem: Problem) -> list[_Piece] | None:
    """None if the problem is dense already, or its segments are not simple runs."""
    if problem.packed:
        return list(_sequences(problem))
    if problem.layout.q_segments is None:
        return _rows_with_distant_windows(problem)
    q_runs, k_runs = _runs(problem.layout.q_segments), _runs(present(problem.layout.kv_segments))
    if q_runs is None or k_runs is None:
        return None
    given = problem.layout.q_offsets
    offsets = [problem.offset] * len(problem.q) if given is None else given[:, 0].tolist()
    return [
        _Piece(row, 0, q_start, k_start, queries, keys, offsets[row] + q_start - k_start)
        for (row, segment), (q_start, queries) in q_runs.items()
        for k_start, keys in [k_runs.get((row, segment), (0, 0))]
    ]


def _rows_with_distant_windows(problem: Problem) -> list[_Piece] | None:
    """Run together, every batch row would visit the keys between all the rows' windows."""
    given, options = problem.layout.q_offsets, problem.options
    length_q, length_k = problem.q.shape[1], problem.k.shape[1]
    if given is None or UNBOUNDED in (options.window_left, options.window_right):
        return None
    if length_k <= _WIDEST_SHARED_BAND:
        return None
    offsets = given[:, 0].tolist()
    if max(offsets) - min(offsets) <= _WIDEST_SHARED_BAND:
        return None
    return [_Piece(row, 0, 0, 0, length_q, length_k, at) for row, at in enumerate(offsets)]


def _sequences(problem: Problem) -> Iterator[_Piece]:
    layout, shared = problem.layout, problem.options.q_offset
    given = None if layout.q_offsets is None else layout.q_offsets.tolist()
    rows = present(layout.cu_seqlens_q).tolist(), present(layout.cu_seqlens_k).tolist()
    for row, (cu_q, cu_k) in enumerate(zip(*rows, strict=True)):
        for n, ((q0, q1), (k0, k1)) in enumerate(zip(pairwise(cu_q), pairwise(cu_k), strict=True)):
            offset = (k1 - k0) - (q1 - q0) if shared is None else shared
            yield _Piece(
                row, n, q0, k0, q1 - q0, k1 - k0, offset if given is None else given[row][n]
            )


def _runs(ids: Tensor) -> dict[tuple[int, int], tuple[int, int]] | None:
    """(row, id) to (start, length), or None if an id comes in more than one run."""
    starts = torch.ones_like(ids, dtype=torch.bool)
    starts[:, 1:] = ids[:, 1:] != ids[:, :-1]
    places = starts.flatten().nonzero()[:, 0]
    positions, segments = torch.stack([places, ids.flatten()[places]]).tolist()
    runs = {}
    for (start, stop), segment in zip(pairwise([*positions, ids.numel()]), segments, strict=True):
        row, column = divmod(start, ids.shape[1])
        if (row, segment) in runs:
            return None
        if segment >= 0:
            runs[row, segment] = column, stop - start
    return runs


def _tokens_first(problem: Problem) -> Problem:
    """Merge the batch into the length once, since that copies a tensor with odd strides."""

    def merged(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1).unsqueeze(0)

    return problem.map_tensors(rows=merged, keys=merged)


def _groups(problem: Problem, pieces: Sequence[_Piece]) -> Iterator[_Group]:
    by_shape: dict[tuple[int, int, int], list[_Piece]] = defaultdict(list)
    for piece in pieces:
        if piece.queries and piece.keys:
            by_shape[piece.queries, piece.keys, piece.offset].append(piece)
    per_token = problem.q.shape[2] * problem.q.shape[3]
    for (queries, keys, _), alike in by_shape.items():
        whole, size = _Group(problem, alike), len(alike)
        if problem.q.is_cpu and not whole.is_view:
            size = _GATHERED_ELEMENTS // (max(queries, keys) * per_token)
        size = max(1, min(size, _GATHERED_MASK // _mask_elements(problem, queries, keys)))
        if len(alike) <= size:
            yield whole
        else:
            yield from (_Group(problem, alike[i : i + size]) for i in range(0, len(alike), size))


def _mask_elements(problem: Problem, queries: int, keys: int) -> int:
    """The most that one piece copies of the mask, or of a derivative of it."""
    if problem.mask is None:
        return 1
    has_derivative = len(problem.inputs) > 1 or "mask" in problem.needs
    _, heads, rows, columns = (problem.mask if has_derivative else compact(problem.mask)).shape
    return heads * min(rows, queries) * min(columns, keys)


class _Spans:
    """Runs of one length along the first axis: a view if evenly spaced, else gathered."""

    def __init__(self, starts: list[int], length: int, device: torch.device) -> None:
        self.count, self.length, self.start = len(starts), length, starts[0]
        steps = {after - before for before, after in pairwise(starts)} or {length}
        self.step = steps.pop()
        self.index: Tensor | None = None
        if steps or self.step < length:
            self.index = (torch.tensor(starts)[:, None] + torch.arange(length)).flatten().to(device)

    def take(self, tokens: Tensor) -> Tensor:
        if self.index is not None:
            return tokens.index_select(0, self.index).unflatten(0, (self.count, self.length))
        windows = tokens[self.start :].unfold(0, self.length, self.step)
        return windows[: self.count].movedim(-1, 1)

    def put(self, tokens: Tensor, value: Tensor) -> None:
        if self.index is None:
            self.take(tokens).copy_(value)
        else:
            tokens.index_copy_(0, self.index, value.flatten(0, 1).to(tokens.dtype))


class _Group:
    """Pieces of one shape, as one dense batch."""

    def __init__(self, problem: Problem, pieces: Sequence[_Piece]) -> None:
        self.problem, self.pieces = problem, pieces
        length_q, length_k, device = problem.q.shape[1], problem.k.shape[1], problem.q.device
        first = pieces[0]
        self.rows = _Spans([p.row * length_q + p.q_start for p in pieces], first.queries, device)
        self.keys = _Spans([p.row * length_k + p.k_start for p in pieces], first.keys, device)
        self.is_view = self.rows.index is None and self.keys.index is None

    def select(self, flat: Problem) -> Problem:
        """The dense problem, given the whole one with its batch merged into its length."""
        dense = flat.map_tensors(
            rows=lambda t: self.rows.take(t[0]),
            keys=lambda t: self.keys.take(t[0]),
            scores=self._take_mask,
            sequences=lambda t: t[self._sequence_index()].unsqueeze(1),
        )
        seeds, origins = flat.layout.seeds, None
        if seeds is not None:
            seeds, origins = seeds[self.places[:, 0]], self.places[:, 2:]
        options = flat.options._replace(q_offset=self.pieces[0].offset)
        dense = dense._replace(layout=Layout(seeds=seeds), options=options, origins=origins)
        return dense if options.program is None else self._with_callers_coordinates(dense)

    def _with_callers_coordinates(self, dense: Problem) -> Problem:
        """A packed sequence counts its positions from its own start, and a segment does not."""
        whole, ids = self.problem, self.problem.layout.sequence_ids
        first_positions = None if whole.packed else self.places[:, 2:]
        provenance = Provenance(self.places[:, 0], len(whole.q), first_positions)
        ids = None if ids is None else ids[self._sequence_index()].unsqueeze(1)
        return dense._replace(layout=dense.layout._replace(sequence_ids=ids), provenance=provenance)

    def store(self, results: Results, values: Results) -> None:
        for name, result in results.items():
            value, role = values[name], ROLES.get(name)
            if role == "rows":
                self.rows.put(result.flatten(0, 1), value)
            elif role == "statistics":
                self.rows.put(result.mT.flatten(0, 1), value.mT)
            elif role == "keys":
                self.keys.put(result.flatten(0, 1), value)
            elif role == "scores":
                self._add_to_mask(result, value.to(result.dtype))
            elif role == "sequences":
                result.index_put_(self._sequence_index(), value[:, 0], accumulate=True)
            else:  # a captured tensor, which every piece has whole
                result.add_(value)

    @cached_property
    def places(self) -> Tensor:
        """(pieces, 4): row, sequence, q_start, k_start."""
        return torch.tensor([piece[:4] for piece in self.pieces], device=self.problem.q.device)

    def _sequence_index(self) -> tuple[Tensor, Tensor]:
        return self.places[:, 0], self.places[:, 1]

    def _take_mask(self, mask: Tensor) -> Tensor:
        """(pieces, H or 1, queries or 1, keys or 1). Expanded axes stay so, and are not copied."""
        own = compact(mask)
        part = self._mask_view(own) if len(self.pieces) == 1 else own[self._mask_index(own)]
        _, heads, rows, keys = mask.shape
        sizes = min(rows, self.rows.length), min(keys, self.keys.length)
        return part.expand(len(self.pieces), heads, *sizes)

    def _add_to_mask(self, total: Tensor, gradient: Tensor) -> None:
        if len(self.pieces) == 1:
            self._mask_view(total).add_(gradient)
        else:
            total.index_put_(self._mask_index(total), gradient, accumulate=True)

    def _mask_view(self, mask: Tensor) -> Tensor:
        (piece,) = self.pieces
        row = piece.row // (len(self.problem.q) // len(mask))
        rows = slice(piece.q_start, piece.q_start + piece.queries)
        keys = slice(piece.k_start, piece.k_start + piece.keys)
        return cut(mask, slice(row, row + 1), EVERYTHING, rows, keys)

    def _mask_index(self, mask: Tensor) -> tuple[Tensor, ...]:
        row, _, q_start, k_start = self.places.T[..., None, None, None]
        batch, heads, rows, keys = mask.shape

        def along(size: int, start: Tensor, length: int) -> Tensor:
            if size == 1:
                return torch.zeros_like(start)
            return start + torch.arange(length, device=mask.device)

        return (
            row // (len(self.problem.q) // batch),
            torch.arange(heads, device=mask.device)[:, None, None],
            along(rows, q_start, self.rows.length).mT,
            along(keys, k_start, self.keys.length),
        )
