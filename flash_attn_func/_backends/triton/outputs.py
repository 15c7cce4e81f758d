"""The sweeps that give out and lse, or their tangents."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._problem import Inputs, Results, all_zero, present
from ..._program import FAULT
from ..._torch_internals import assert_on_device
from ..lse_limits import LARGEST_LSE, may_have_approximate_lse
from . import kernels
from .operands import (
    ABSENT,
    Arguments,
    Operand,
    as_operand,
    in_float32,
    mask_arguments,
    new_operand,
    with_strides,
)
from .sweeps import Sweeps

NO_PARTS: Arguments = {"peak": None, "log2_total": None}
_CHECKED_TOKENS = 2048


class Mending(NamedTuple):
    """Another back end's results, of which a pass overwrites only the suspects'."""

    results: Results
    witness: Tensor | None  # one number; unless it is finite, every head is a suspect


class Softmax(NamedTuple):
    """The forward pass's results, as the derivative kernels read them."""

    outputs: Arguments  # out, and redone for the suspects
    parts: Arguments  # of the lse
    suspects: Arguments


class Direction(NamedTuple):
    """The tangents of the inputs, as the kernels read them."""

    q: Operand
    k: Operand
    v: Operand
    bias: Arguments  # of the mask and the slopes
    moves_scores: bool


def read_direction(sweeps: Sweeps, u: Inputs) -> Direction:
    bias = mask_arguments("t_mask", u.mask, sweeps.batch, sweeps.keys)
    bias["t_slopes"] = in_float32(u.slopes)
    moves_scores = not all_zero(u._replace(v=None))
    q, k, v = (as_operand(tangent, sweeps.dtype) for tangent in (u.q, u.k, u.v))
    return Direction(q, k, v, bias, moves_scores)


def _scores_are_finer_than_tf32(sweeps: Sweeps, mending: Mending | None) -> bool:
    """Those of a derivative, which then cannot use an lse of TF32 scores."""
    if sweeps.dtype is not torch.float32 or sweeps.problem.kind == "forward":
        return False
    return mending is not None or sweeps.precision != "tf32"


def find_suspects(
    sweeps: Sweeps, lse: Tensor, limit: float, mending: Mending | None, parts: Arguments
) -> Arguments:
    """The heads with an lse beyond this limit, as `is_suspect` reads them."""
    suspects = sweeps.empty(sweeps.batch, sweeps.heads)
    arguments = dict(parts, lse=lse, suspects=suspects, witness=mending and mending.witness)
    arguments.update(tokens=sweeps.queries, limit=limit)
    arguments.update(
        heeds_mark=int(_scores_are_finer_than_tf32(sweeps, mending)), TOKENS=_CHECKED_TOKENS
    )
    sweeps.run_small(kernels.find_suspects, suspects.numel(), arguments)
    return {"suspects": suspects, "has_suspects": 1, "only_suspects": int(mending is not None)}


def forward(sweeps: Sweeps, out: Operand, others: Arguments) -> None:
    """`others` has the suspects, and the lse or its parts."""
    arguments = with_strides(q=sweeps.q, k=sweeps.k, v=sweeps.v, out=out)
    may_fault = sweeps.stage is not None and sweeps.stage.fault is not None
    fault = sweeps.zeros(1, dtype=torch.int32) if may_fault else None
    arguments.update(NO_PARTS, lse=None, fault=fault)
    sweeps.run("forward", kernels.forward, arguments | others)
    if fault is None:
        return
    if not fault.is_cpu:
        assert_on_device(fault == 0, FAULT)
    elif fault.any():
        raise IndexError(FAULT)


def tangent(sweeps: Sweeps, u: Direction, softmax: Softmax, t_out: Tensor, t_lse: Tensor) -> None:
    arguments = with_strides(q=sweeps.q, k=sweeps.k, v=sweeps.v, tq=u.q, tk=u.k, tv=u.v)
    arguments |= softmax.outputs if u.moves_scores else with_strides(out=ABSENT, redone=ABSENT)
    arguments |= softmax.parts | softmax.suspects | u.bias
    arguments.update(with_strides(t_out=new_operand(t_out)), t_lse=t_lse)
    sweeps.run("tangent", kernels.tangent, arguments)
    if u.moves_scores:
        sweeps.run("tangent", kernels.tangent, arguments | {"only_suspects": 1})


def _saved_is_too_coarse(sweeps: Sweeps) -> bool:
    """For every head. An error in a score cancels in the softmax only if the lse has it too."""
    problem = sweeps.problem
    if sweeps.dtype is torch.float32:
        return sweeps.precision == "tf32"
    # Dropout's factor is rounded into a half out, whose products then fail to cancel in a row with
    # one dominant key.
    return problem.options.dropout_p > 0 or may_have_approximate_lse(problem)


def _new_working_out(sweeps: Sweeps) -> Tensor:
    """An out, or its tangent, that is computed only for a later kernel."""
    dtype = torch.float32 if sweeps.problem.options.dropout_p else sweeps.dtype
    return sweeps.empty(sweeps.batch, sweeps.queries, sweeps.heads, sweeps.v_dim, dtype=dtype)


def find_softmax(sweeps: Sweeps, mending: Mending | None = None) -> Softmax:
    saved, redone = sweeps.problem.saved, new_operand(_new_working_out(sweeps))
    parts = {name: sweeps.new_statistic() for name in NO_PARTS}
    lse = present(in_float32(saved.lse))
    suspects = find_suspects(sweeps, lse, LARGEST_LSE[sweeps.dtype], mending, parts)
    redoes_all = mending is None and _saved_is_too_coarse(sweeps)
    forward(sweeps, redone, parts | suspects | {"only_suspects": int(not redoes_all)})
    out = redone if redoes_all else as_operand(saved.out, sweeps.dtype)
    return Softmax(with_strides(out=out, redone=redone), parts, suspects)


def find_tangent(sweeps: Sweeps, u: Direction, softmax: Softmax) -> tuple[Operand, Tensor]:
    t_out, t_lse = sweeps.problem.saved.out_tangent, sweeps.problem.saved.lse_tangent
    is_rounded = sweeps.dtype.itemsize == 2 and sweeps.problem.options.dropout_p > 0
    if t_out is not None and t_lse is not None and not is_rounded:
        return as_operand(t_out, sweeps.dtype), present(in_float32(t_lse))
    t_out, t_lse = _new_working_out(sweeps), sweeps.new_statistic()
    tangent(sweeps, u, softmax, t_out, t_lse)
    return new_operand(t_out), t_lse
