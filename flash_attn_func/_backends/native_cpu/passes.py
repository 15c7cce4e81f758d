"""Runs one pass on a kernel: plans it, allocates its results and launches it."""

from __future__ import annotations

import os
from collections.abc import Hashable
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._problem import Problem, Results, flatten, new_results_as_wanted, term_name, terms_of
from ..long_sums import sum_dtype
from . import binding
from .loading import Kernel
from .schedule import Schedule, input_named, plan

_ROWS_PER_ADDITION = 64  # to the gradient of a key
_shape_of, _dtype_of = attrgetter("shape"), attrgetter("dtype")


class _Prepared(NamedTuple):
    """What follows from a pass's shapes and options, which the layers of a model share."""

    schedule: Schedule
    description: bytes
    result_names: tuple[str, ...]  # in the kernel's order


_prepared: dict[Hashable, _Prepared] = {}  # a small pass takes less time to run than to prepare
_MOST_PREPARED = 256


def launch_pass(kernel: Kernel, program: Kernel | None, problem: Problem) -> Results:
    operands = binding.operands_of(problem)
    is_present = tuple(map(is_not, operands, repeat(None)))
    tensors: list[Any] = list(compress(operands, is_present))
    if any(map(Tensor.is_neg, tensors)):  # a sign that is not in memory
        header, flat = flatten(problem)
        resolved = header.problem([x.resolve_neg() for x in flat])
        return launch_pass(kernel, program, resolved._replace(whole_lse=problem.whole_lse))

    key = (
        *(problem.options, problem.needs, problem.result_layout, problem.earlier_terms, is_present),
        *(torch.get_num_threads(), os.getpid()),  # a fork has lost torch's threads
        *map(_shape_of, tensors),
        *map(Tensor.stride, tensors),
        *map(_dtype_of, tensors),
    )
    prepared = _prepared.get(key)
    schedule = plan(problem) if prepared is None else prepared.schedule
    results = _new_results(problem, schedule)
    if prepared is None:
        if len(_prepared) >= _MOST_PREPARED:
            _prepared.clear()
        prepared = _prepared[key] = _Prepared(
            schedule, *binding.describe(problem, schedule, results)
        )
    tensors += map(results.__getitem__, prepared.result_names)
    binding.launch(kernel, program, problem, prepared.description, tensors)

    for name, copies in schedule.copies.items():
        for full in (name, *[term_name(name, term) for term in problem.earlier_terms]):
            total = results[full].sum(0) if copies > 1 else results[full][0]
            results[full] = total.to(input_named(problem, name).dtype)
    return results


def _new_results(problem: Problem, schedule: Schedule) -> Results:
    if problem.earlier_terms:
        return {
            term.names[name]: result
            for term in terms_of(problem)
            for name, result in _new_results(term.problem, schedule).items()
        }
    written = problem
    if schedule.copies:
        written = problem._replace(needs=problem.needs.difference(schedule.copies))
    results = new_results_as_wanted(written)
    if problem.packed:  # the kernel never visits a token that is in no sequence
        for name, result in results.items():
            result.fill_(-torch.inf if name == "lse" and problem.kind == "forward" else 0)
    for name, copies in schedule.copies.items():
        dtype = sum_dtype(problem, name, 1 if name == "mask" else _ROWS_PER_ADDITION)
        shape = input_named(problem, name).shape
        results[name] = problem.q.new_zeros((copies, *shape), dtype=dtype)
    return results
