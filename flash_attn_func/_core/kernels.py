"""What the operators run, on real tensors and on fakes. An operator's results are contiguous."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backends import selection
from .._mods.program import check_operands, read_program
from .._problem import AUXILIARY, Header, Problem, Results, as_wanted, present
from .._torch_internals import (
    below_autograd,
    dispatch_is_idle,
    has_values,
    never_compiled,
    plain_tensor_ops,
)
from .operators import LIBRARY, OPERATORS, Operator, call_operator
from .value_checks import check_sequence_offsets

Result = TypeVar("Result")


@never_compiled
def uncompiled(function: Callable[..., Result], *arguments: Any) -> Result:
    """After a graph break under a transform, Dynamo would compile every frame beneath it."""
    return function(*arguments)


def run_below_autograd(header: Header, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a pass and record no derivative. Tracers, profilers and subclasses see an operator."""
    if torch.compiler.is_dynamo_compiling():
        return uncompiled(run_below_autograd, header, tensors)
    # Transposed with view tracking on, a Function's result could not be edited in place.
    if dispatch_is_idle(tensors) or (not below_autograd and all(map(has_values, tensors))):
        with plain_tensor_ops(tensors[0]):
            tokens_first, operands = header.tokens_first(tensors)
            return header.in_own_layout(tuple(_results(tokens_first.problem(operands)).values()))
    with below_autograd():
        results = call_operator(*header.tokens_first(tensors))
    with plain_tensor_ops(tensors[0]):
        return header.in_own_layout(results)


def run_kernel(problem: Problem) -> Results:
    """Run a pass on plain tensors whose tokens come before their heads."""
    if torch.compiler.is_dynamo_compiling():
        return uncompiled(run_kernel, problem)
    with plain_tensor_ops(problem.q):
        return _results(problem)


def _is_empty(problem: Problem) -> bool:
    """Several kernels crash on these, some the whole process."""
    offsets, options = problem.layout.cu_seqlens_q, problem.options
    if offsets is not None and 0 in (
        offsets.shape[-1] - 1,
        options.max_seqlen_q,
        options.max_seqlen_k,
    ):
        return True
    return problem.q.numel() == 0 or problem.k.numel() == 0


def _check_forward(problem: Problem) -> None:
    """The interface cannot read values under vmap, and a saved program runs without it."""
    q, k, v = problem.q, problem.k, problem.v
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if q.shape[-1] == 0:
        raise ValueError(f"the head dim of q must not be 0, got shape {tuple(q.shape)}")
    if problem.packed:
        check_sequence_offsets(problem)


def _results(problem: Problem) -> Results:
    if problem.options.program is not None:
        check_operands(problem, read_program(problem.options.program))
    if problem.cotangents:
        first, *rest = problem.cotangents
        if first.out is None:
            first = first._replace(out=torch.zeros_like(present(problem.saved.out)))
            problem = problem._replace(cotangents=(first, *rest))
    elif len(problem.inputs) == 1:
        _check_forward(problem)
    found = problem.blank_results() if _is_empty(problem) else selection.run_on_best(problem)
    return {
        # Where no query sees a key, no kernel runs to give the auxiliary results.
        name: problem.new_auxiliary(name)
        if name in AUXILIARY and name not in found
        else as_wanted(problem, name, found[name])
        for name in problem.result_names
    }


def _real(operator: Operator, *arguments: Any) -> Sequence[Tensor | None]:
    problem = operator.problem(arguments)
    return operator.returned(problem, run_kernel(problem))


def _fake(operator: Operator, *arguments: Any) -> Sequence[Tensor | None]:
    problem = operator.problem(arguments)
    results = problem.new_results(Tensor.new_empty)
    for name in set(AUXILIARY).intersection(problem.result_names):
        results[name] = problem.new_auxiliary(name, Tensor.new_empty)
    return operator.returned(problem, results)


for _operator in OPERATORS.values():
    LIBRARY.impl(_operator.name, partial(_real, _operator), "CompositeExplicitAutograd")
    torch.library.register_fake(_operator.overload, partial(_fake, _operator), lib=LIBRARY)
