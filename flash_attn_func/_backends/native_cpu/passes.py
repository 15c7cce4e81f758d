"""Runs one pass on a kernel: plans it, allocates its results and launches it."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from ..._problem import Problem, Results, flatten, new_results_as_wanted
from ..long_sums import sum_dtype
from .binding import Call, operands_of
from .loading import Kernel
from .schedule import Schedule, input_named, plan, useful_threads

# A pass too small for a second thread takes less time to run than to plan and describe, so its
# Call is kept. One that is in use is not in here, which keeps threads apart.
_small_calls: dict[Hashable, Call] = {}
_MOST_SMALL_CALLS = 256
_ROWS_PER_ADDITION = 64  # to the gradient of a key


def launch_pass(kernel: Kernel, program: Kernel | None, problem: Problem) -> Results:
    operands = operands_of(problem)
    tensors = [x for x in operands if x is not None]
    if any(map(Tensor.is_neg, tensors)):  # a sign that is not in memory
        header, flat = flatten(problem)
        return launch_pass(kernel, program, header.problem([x.resolve_neg() for x in flat]))

    layouts = [x if x is None else (x.shape, x.stride(), x.dtype) for x in operands]
    key = problem.options, problem.needs, problem.result_layout, *layouts
    call = _small_calls.pop(key, None)
    is_kept = call is not None or (program is None and useful_threads(problem) <= 1)
    schedule = plan(problem) if call is None else call.schedule
    results = _new_results(problem, schedule)
    call = call or Call(problem, program, schedule, results)
    call.launch(kernel, problem, [*tensors, *results.values()])
    if is_kept:
        if len(_small_calls) >= _MOST_SMALL_CALLS:
            _small_calls.clear()
        _small_calls[key] = call

    for name, copies in schedule.copies.items():
        total = results[name].sum(0) if copies > 1 else results[name][0]
        results[name] = total.to(input_named(problem, name).dtype)
    return results


def _new_results(problem: Problem, schedule: Schedule) -> Results:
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
