"""Runs a problem that has vmap's batch axes on a back end that takes only one.

Folding the axes into one copies an operand that the samples share, once for each sample. So the
samples are taken a few at a time, which bounds those copies, and one at a time needs none.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._problem import (
    Problem,
    Results,
    accumulation_dtype,
    compact,
    flatten,
    may_share_rows,
    named,
)

Run = Callable[[Problem], Results]

# Bytes that one call may spend on copies. A CPU wants them in cache, an accelerator few launches.
_CPU_COPIES, _ACCELERATOR_COPIES = 2**23, 2**28


def run_folded(problem: Problem, run_flat: Run) -> Results:
    order, axes = _folding_order(problem), tuple(range(len(problem.batch_shape)))
    arranged = problem if order == axes else _each(problem, lambda _, t: t.movedim(order, axes))
    samples = math.prod(problem.batch_shape[:-1])
    copied = _copied_bytes(arranged) if samples > 1 else 0
    budget = _CPU_COPIES if problem.q.is_cpu else _ACCELERATOR_COPIES
    if copied > budget:
        return _run_in_parts(problem, run_flat, share=budget / copied)
    results = _run_in_one_call(arranged, run_flat)
    return results if order == axes else {n: t.movedim(axes, order) for n, t in results.items()}


def _each(problem: Problem, change: Callable[[str, Tensor], Tensor]) -> Problem:
    header, tensors = flatten(problem)
    pairs = zip(header.slots, tensors, strict=True)
    return header.problem([change(slot.name, tensor) for slot, tensor in pairs])


def _folding_order(problem: Problem) -> tuple[int, ...]:
    """Runs of batch rows may share a row of the mask. So the axes that a mask of quadratic size
    spans go first, and it is never copied."""
    axes, mask = range(len(problem.batch_shape)), problem.mask
    if mask is None or 1 in compact(mask).shape[-2:]:
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: mask.shape[axis] == 1))


def _spread(name: str, tensor: Tensor, batch_shape: torch.Size) -> tuple[int, ...]:
    """The batch axes of a tensor just before they are folded."""
    if not may_share_rows(name):
        return batch_shape
    own = tensor.shape[: len(batch_shape)]
    last = max((axis for axis, size in enumerate(own) if size != 1), default=0)
    return *batch_shape[:last], *own[last:]


def _copied_bytes(problem: Problem) -> int:
    """What folding spends on the shared operands, and on each sample's gradient of them."""
    axes, total = len(problem.batch_shape), 0
    header, tensors = flatten(problem)
    for (part, term, name), tensor in zip(header.slots, tensors, strict=True):
        spread, own = _spread(name, tensor, problem.batch_shape), compact(tensor).shape
        has_gradient = (part, term) == ("inputs", 0) and name in problem.needs
        is_summed = has_gradient and tensor.shape[:axes] != spread
        rows = math.prod(spread)
        if is_summed or 1 < math.prod(own[:axes]) < rows:  # a lone row folds to a stride of 0
            total += rows * math.prod(own[axes:]) * tensor.element_size()
    return total


def _run_in_one_call(problem: Problem, run_flat: Run) -> Results:
    batch_shape = problem.batch_shape
    axes = len(batch_shape)

    def folded(name: str, tensor: Tensor) -> Tensor:
        own, spread = compact(tensor, first_axis=axes), _spread(name, tensor, batch_shape)
        rows = own if own.shape[:axes] == spread else own.expand(*spread, *own.shape[axes:])
        rows = rows.flatten(0, axes - 1)
        return rows if own is tensor else rows.expand(-1, *tensor.shape[axes:])

    results = run_flat(_each(problem, folded))
    if not problem.cotangents:
        return {name: result.unflatten(0, batch_shape) for name, result in results.items()}
    return {
        name: results[name].unflatten(0, _spread(name, x, batch_shape)).sum_to_size(x.shape)
        for name, x in named(problem.inputs[0]).items()
        if name in problem.needs
    }


def _run_in_parts(problem: Problem, run_flat: Run, share: float) -> Results:
    """Cut the outermost mapped axis into parts of at most this share of it, or single samples."""
    axis, size = next((axis, size) for axis, size in enumerate(problem.batch_shape) if size > 1)
    step = max(1, int(size * share))
    results = problem.new_results(Tensor.new_empty)
    if problem.return_dmask:
        results["dmask"] = problem.new_auxiliary("dmask", Tensor.new_empty)
    # The gradients of inputs that the samples share.
    totals = {
        name: torch.zeros_like(result, dtype=accumulation_dtype(result.dtype))
        for name, result in results.items()
        if result.shape[axis] == 1
    }
    for start in range(0, size, step):
        part = (slice(None),) * axis + (slice(start, start + step),)
        samples = _each(problem, lambda _, t: t if t.shape[axis] == 1 else t[part])  # noqa: B023
        for name, result in run_folded(samples, run_flat).items():
            if name in totals:
                totals[name] += result
            else:
                results[name][part] = result
    return results | {name: results[name].copy_(total) for name, total in totals.items()}
