"""What the operators run, on real tensors and on fakes. An operator's results are contiguous."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends import selection
from .._mods.program import check_operands, read_program
from .._problem import (
    AUXILIARY,
    Problem,
    Results,
    as_wanted,
    in_order_of,
    present,
    with_tokens_first,
)
from .._ranks.ring import run_in_ring
from .._torch_internals import never_compiled, plain_tensor_ops
from .operators import LIBRARY, OPERATORS, decode
from .value_checks import check_sequence_offsets

Result = TypeVar("Result")


@never_compiled
def uncompiled(function: Callable[..., Result], *arguments: Any) -> Result:
    """After a graph break under a transform, Dynamo would compile every frame beneath it."""
    return function(*arguments)


def run_kernel(problem: Problem) -> Results:
    """Run a pass on plain tensors, and record nothing. The results are in `result_names`' order."""
    if is_dynamo_compiling():
        return uncompiled(run_kernel, problem)
    # Transposed with view tracking on, a Function's result could not be edited in place.
    with plain_tensor_ops(problem.q):
        if problem.heads_first:
            return in_order_of(problem, _results(with_tokens_first(problem)))
        return _results(problem)


def _results(problem: Problem) -> Results:
    # The interface cannot read values under vmap, and a saved program runs without it.
    q, k, v = problem.q, problem.k, problem.v
    if not q.dtype is k.dtype is v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if problem.options.program is not None:
        check_operands(problem, read_program(problem.options.program))
    # A KV-cache step has been checked before its write, and a derivative in its forward pass.
    if problem.packed and problem.saved.out is None and not problem.options.cache_step:
        check_sequence_offsets(problem)
    if problem.cotangents and problem.cotangents[0].out is None:
        first, *rest = problem.cotangents
        first = first._replace(out=torch.zeros_like(present(problem.saved.out)))
        problem = problem._replace(cotangents=(first, *rest))
    if problem.options.ring is not None:  # a rank with no tokens still takes part
        return run_in_ring(problem, _results)
    found = _blank_results(problem) if _is_empty(problem) else selection.run_on_best(problem)
    results = {}
    for name in problem.result_names:
        # Where no query sees a key, no kernel runs to give the auxiliary results.
        result = (
            problem.new_auxiliary(name) if name not in found and name in AUXILIARY else found[name]
        )
        results[name] = result if result.is_contiguous() else as_wanted(problem, name, result)
    return results


def _is_empty(problem: Problem) -> bool:
    """Several kernels crash on these, some the whole process."""
    offsets, options = problem.layout.cu_seqlens_q, problem.options
    if offsets is not None and 0 in (
        offsets.shape[-1] - 1,
        options.max_seqlen_q,
        options.max_seqlen_k,
    ):
        return True
    return not (problem.q.numel() and problem.k.numel())


def _blank_results(problem: Problem) -> Results:
    if problem.q.shape[-1] == 0:
        raise ValueError(f"the head dim of q must not be 0, got shape {tuple(problem.q.shape)}")
    return problem.blank_results()


def _real(*arguments: Any) -> list[Tensor]:
    return list(run_kernel(decode(arguments)).values())


def _fake(*arguments: Any) -> list[Tensor]:
    problem = decode(arguments)
    results = problem.new_results(Tensor.new_empty)
    return [
        problem.new_auxiliary(name, Tensor.new_empty) if name in AUXILIARY else results[name]
        for name in problem.result_names
    ]


for _operator in OPERATORS:
    LIBRARY.impl(_operator.name(), _real, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=LIBRARY)
