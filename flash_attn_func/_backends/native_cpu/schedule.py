"""How a pass is cut into tasks that never write the same memory, which makes it repeatable.

A unit is one kv head of one sequence of one batch row. Units that add to the same gradient, such
as that of a broadcast mask, run one after another in one task. If that leaves too few tasks for
the threads, they are cut into `unit_parts`, and then each unit's rows into `row_parts`. A gradient
that several parts add to gets a copy for each, and the copies are summed afterwards.

If there are too few rows as well, as in decoding, the tasks run in turn and the threads share each
matrix product, by `key_parts`.
"""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

from torch import Tensor

from ..._problem import Problem, captured_position, named, present
from . import threads

_MULTIPLICATIONS_PER_THREAD = 2**17  # fewer are done before another thread has woken
_FEWEST_ROWS = 16  # in a part; each part copies the keys afresh
_FEWEST_KEYS = 512  # in a part; threads meet twice for each block of rows
_ELEMENTS_IN_COPIES = 2**26
_EVEN_ENOUGH = 0.85  # the share of the threads that are busy, on average
_ROWS_PER_COPY = 16  # copying a key costs about as much as multiplying it by so many rows
_POINTWISE_SHARE = 0.2  # of the time for a pair, which parts of the keys do not share out


class Schedule(NamedTuple):
    longest: tuple[int, int]  # the most queries and keys in a sequence
    unit_sizes: tuple[int, ...]  # the batch axes, then sequences and kv heads
    unit_is_summed: list[bool]
    inner_axis: int  # a thread takes units in turn along this axis, and keeps what they share
    shares_weights: bool
    unit_parts: int
    row_parts: int
    key_parts: int
    threads: int
    copies: dict[str, int]  # of each gradient that is added to, rather than written once


def is_captured(name: str) -> bool:
    return captured_position(name) is not None


def input_named(problem: Problem, name: str) -> Tensor:
    x = problem.inputs[0]
    return present(getattr(x, name) if name in x._fields else named(x)[name])


def plan(problem: Problem) -> Schedule:
    offsets = problem.layout.cu_seqlens_q
    *batch, tokens, heads, dim = problem.q.shape
    *_, keys, kv_heads, _ = problem.k.shape
    queries, sequences = tokens, 1
    if offsets is not None:
        (queries, keys), sequences = _longest_sequences(problem), offsets.shape[-1] - 1
    sizes, batch_rows = (*batch, sequences, kv_heads), math.prod(batch)
    work = batch_rows * (tokens * heads + _ROWS_PER_COPY * kv_heads) * keys * dim
    count = threads.claim(work * len(problem.inputs) // _MULTIPLICATIONS_PER_THREAD)

    summed_axes, is_summed, summed_units = {}, [False] * len(sizes), 1
    for name in sorted(problem.needs):
        summed_axes[name] = _summed_axes(problem, name, batch)
        for axis in summed_axes[name]:
            summed_units *= 1 if is_summed[axis] else sizes[axis]
            is_summed[axis] = True
    tasks = batch_rows * sequences * kv_heads // summed_units
    if not is_summed[-2]:  # packed sequences count by their share of the longest
        tasks = tasks // sequences * (tokens // queries)
    unit_parts = row_parts = key_parts = 1
    if not _keeps_busy(tasks, count):
        rows = queries * (heads // kv_heads)
        unit_parts, row_parts, key_parts = _cut(problem, tasks, count, summed_units, rows, keys)

    copies = {}
    for name, axes in summed_axes.items():
        if (axes and unit_parts > 1) or (row_parts > 1 and _sums_rows(problem, name)):
            copies[name] = unit_parts * row_parts
        elif axes or name not in ("q", "k", "v"):
            copies[name] = 1
    inner, parts = _inner_axis(problem, batch), (unit_parts, row_parts, key_parts)
    return Schedule((queries, keys), sizes, is_summed, *inner, *parts, count, copies)


def _longest_sequences(problem: Problem) -> tuple[int, int]:
    queries, keys, options = problem.q.shape[-3], problem.k.shape[-3], problem.options
    if problem.layout.block_table is not None:
        keys *= problem.layout.block_table.shape[-1]
    return min(queries, options.max_seqlen_q), min(keys, options.max_seqlen_k)


def _cut(
    problem: Problem, tasks: int, thread_count: int, summed_units: int, rows: int, keys: int
) -> tuple[int, int, int]:
    """The parts of the summed units, of each unit's rows and of its keys, for too few tasks."""
    most_unit_parts, most_row_parts = summed_units, rows // _FEWEST_ROWS
    most_copies, sums_rows = _limit_on_copies(problem)
    if min(most_unit_parts, thread_count) > most_copies and not sums_rows:
        most_unit_parts = 1  # row parts alone need no copy of it
    unit_parts = _parts(tasks, thread_count, min(most_unit_parts, most_copies))
    if most_copies < thread_count and (unit_parts > 1 or sums_rows):
        most_row_parts = min(most_row_parts, most_copies // unit_parts)
    row_parts = _parts(tasks * unit_parts, thread_count, most_row_parts)
    key_parts = _key_parts(tasks * unit_parts * row_parts, thread_count, rows, keys)
    return (1, 1, key_parts) if key_parts > 1 else (unit_parts, row_parts, 1)


def _sums_rows(problem: Problem, name: str) -> bool:
    """Whether several rows of one unit add to one element of an input's gradient."""
    if name != "mask":
        return name != "q"
    *_, mask_heads, mask_rows, _ = present(problem.mask).shape
    # A query's heads are rows of their own, and may fall in different parts.
    return mask_rows == 1 or (mask_heads == 1 and problem.q.shape[-2] > problem.k.shape[-2])


def _limit_on_copies(problem: Problem) -> tuple[int, bool]:
    """The most copies of the gradients that can be quadratic in size, and if one sums rows."""
    names = [name for name in problem.needs if name == "mask" or is_captured(name)]
    if not names:
        return sys.maxsize, False
    # A captured tensor's is in float64.
    elements = sum(input_named(problem, x).numel() * (1 + is_captured(x)) for x in names)
    sums_rows = any(_sums_rows(problem, name) for name in names)
    return max(2, _ELEMENTS_IN_COPIES // max(1, elements)), sums_rows


def _summed_axes(problem: Problem, name: str, batch: list[int]) -> list[int]:
    """The axes along which several units add to one element of an input's gradient."""
    shape = input_named(problem, name).shape
    axes = [axis for axis, size in enumerate(batch) if shape[axis] != size]
    if name == "mask" and shape[-3] == 1 and problem.k.shape[-2] > 1:
        axes.append(len(batch) + 1)
    if is_captured(name):  # any sequence and head may load any element
        axes += [len(batch), len(batch) + 1]
    return axes


def _inner_axis(problem: Problem, batch: list[int]) -> tuple[int, bool]:
    """The longest batch axis that shares its keys, else the kv heads; and if it shares weights."""
    sharing = [axis for axis, size in enumerate(batch) if size > 1 and _is_shared(problem.k, axis)]
    if not sharing:
        return len(batch) + 1, False
    axis = max(sharing, key=batch.__getitem__)
    operands = named(problem.inputs[0]) | named(problem.layout)
    shares_weights = all(
        _is_shared(x, axis) for n, x in operands.items() if n not in ("v", "seeds")
    )
    # The derivatives of softcap and of a program need the scores, which are not kept.
    return axis, shares_weights and not problem.options.softcap and not problem.options.program


def _is_shared(tensor: Tensor, axis: int) -> bool:
    return tensor.shape[axis] == 1 or tensor.stride(axis) == 0


def _key_parts(tasks: int, thread_count: int, rows: int, keys: int) -> int:
    """More than one only if that is clearly faster than a thread for each task."""
    parts = max(1, min(thread_count, keys // _FEWEST_KEYS))
    serial = _POINTWISE_SHARE * rows / (rows + _ROWS_PER_COPY)
    speed_up = 1 / (serial + (1 - serial) / parts)
    return parts if _EVEN_ENOUGH * speed_up > tasks else 1


def _parts(tasks: int, thread_count: int, most: int) -> int:
    """The fewest parts of each task that keep the threads evenly busy."""
    parts = 1
    while parts < most and not _keeps_busy(tasks * parts, thread_count):
        parts += 1
    return parts


def _keeps_busy(tasks: int, thread_count: int) -> bool:
    return tasks >= _EVEN_ENOUGH * thread_count * math.ceil(tasks / thread_count)
