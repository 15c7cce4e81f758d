"""What the operators run, on real tensors and on fakes. Every result is contiguous."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._backends import selection
from .._problem import Problem, Tensors, present
from .._torch_internals import plain_tensor_ops
from .schemas import LIBRARY, OPERATORS, Operator
from .value_checks import check_sequence_offsets


def _is_empty(problem: Problem) -> bool:
    """Several kernels crash on these, some the whole process."""
    offsets, options = problem.layout.cu_seqlens_q, problem.options
    if offsets is not None and 0 in (
        offsets.shape[1] - 1,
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
    if problem.packed:
        check_sequence_offsets(problem)


def _dropout_outputs(problem: Problem, allocate: Any) -> tuple[Tensor, Tensor]:
    q = problem.q
    shape = problem.dmask_shape() if problem.return_dmask else (0,)
    return (
        allocate(2, dtype=torch.int64, device=q.device),
        allocate(shape, dtype=q.dtype, device=q.device),
    )


def _kernel(operator: Operator, *args: Any) -> Tensors:
    problem = operator.problem(args)
    with plain_tensor_ops():
        if problem.cotangents:
            first, *rest = problem.cotangents
            if first.out is None:
                first = first._replace(out=torch.zeros_like(present(problem.saved.out)))
                problem = problem._replace(cotangents=(first, *rest))
        elif len(problem.inputs) == 1:
            _check_forward(problem)
        if _is_empty(problem):
            return problem.blank_results()
        return tuple([None if t is None else t.contiguous() for t in selection.run(problem)])


def _dropout_kernel(operator: Operator, *args: Any) -> Tensors:
    """Back ends return (out, lse), then rng_state and S_dmask where they have them."""
    out, lse, *rest = _kernel(operator, *args)
    rng_state, dmask = rest or (None, None)
    problem = operator.problem(args)
    blank_state, blank_dmask = _dropout_outputs(
        problem._replace(return_dmask=problem.return_dmask and dmask is None), torch.zeros
    )
    return (
        out,
        lse,
        blank_state if rng_state is None else rng_state,
        blank_dmask if dmask is None else dmask,
    )


def _fake(operator: Operator, *args: Any) -> Tensors:
    return operator.problem(args).new_results(torch.empty)


def _dropout_fake(operator: Operator, *args: Any) -> Tensors:
    return *_fake(operator, *args), *_dropout_outputs(operator.problem(args), torch.empty)


for _name, _operator in OPERATORS.items():
    _real, _shapes = (_dropout_kernel, _dropout_fake) if "dropout" in _name else (_kernel, _fake)
    LIBRARY.impl(_name, partial(_real, _operator), "CompositeExplicitAutograd")
    torch.library.register_fake(_operator.overload, partial(_shapes, _operator), lib=LIBRARY)
