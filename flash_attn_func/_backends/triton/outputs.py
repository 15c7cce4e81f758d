"""The sweeps that give out and lse, or their tangents."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._mods.program import FAULT
from ..._problem import Inputs, Results, all_zero, present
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

    out: Operand
    redone: Operand  # the suspects' out, which only a tangent sweep reads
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


def witness_arguments(witness: Tensor | None, lse: Tensor) -> Arguments:
    """With the lse in its place, one binary serves with and without a witness."""
    return {"witness": lse if witness is None else witness, "has_witness": int(witness is not None)}


def _find_suspects(sweeps: Sweeps, mending: Mending | None, parts: Arguments) -> Arguments:
    """The heads whose saved lse is of no use, as `is_suspect` reads them."""
    lse = present(in_float32(sweeps.problem.saved.lse))
    suspects = sweeps.empty(sweeps.batch, sweeps.heads)
    is_finer_than_tf32 = sweeps.dtype is torch.float32 and sweeps.precision != "tf32"
    arguments = witness_arguments(mending and mending.witness, lse) | parts
    arguments.update(lse=lse, suspects=suspects, limit=LARGEST_LSE[sweeps.dtype])
    arguments.update(tokens=sweeps.queries, TOKENS=_CHECKED_TOKENS)
    arguments.update(heeds_mark=int(is_finer_than_tf32))
    sweeps.run_small(kernels.find_suspects, sweeps.batch * sweeps.heads, arguments)
    return {"suspects": suspects, "only_suspects": int(mending is not None)}


def forward(sweeps: Sweeps, out: Operand, others: Arguments) -> None:
    """`others` has the lse and a witness, or the parts of the lse and the suspects."""
    arguments = with_strides(q=sweeps.q, k=sweeps.k, v=sweeps.v, out=out)
    may_fault = sweeps.stage is not None and sweeps.stage.fault is not None
    fault = sweeps.zeros(1, dtype=torch.int32) if may_fault else None
    arguments.update(NO_PARTS, lse=None, fault=fault, suspects=None)
    arguments.update(witness=None, has_witness=0, limit=0.0)
    sweeps.run("forward", kernels.forward, arguments | others)
    if fault is None:
        return
    if not fault.is_cpu:
        assert_on_device(fault == 0, FAULT)
    elif fault.any():
        raise IndexError(FAULT)


def tangent(sweeps: Sweeps, u: Direction, softmax: Softmax, t_out: Tensor, t_lse: Tensor) -> None:
    arguments = with_strides(q=sweeps.q, k=sweeps.k, v=sweeps.v, tq=u.q, tk=u.k, tv=u.v)
    out, redone = (softmax.out, softmax.redone) if u.moves_scores else (ABSENT, ABSENT)
    arguments |= with_strides(out=out, redone=redone)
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


def find_softmax(sweeps: Sweeps, for_tangent: bool, mending: Mending | None = None) -> Softmax:
    """Unless it is `for_tangent`, the suspects' parts are left to the pullback's sweep by query."""
    parts = {name: sweeps.new_statistic() for name in NO_PARTS}
    if mending is not None:
        return Softmax(ABSENT, ABSENT, parts, _find_suspects(sweeps, mending, NO_PARTS))
    suspects, redone = _find_suspects(sweeps, None, parts), ABSENT
    redoes_all = _saved_is_too_coarse(sweeps)
    if redoes_all or for_tangent:
        redone = new_operand(_new_working_out(sweeps))
        forward(sweeps, redone, parts | suspects | {"only_suspects": int(not redoes_all)})
    out = redone if redoes_all else as_operand(sweeps.problem.saved.out, sweeps.dtype)
    return Softmax(out, redone, parts, suspects)


def saved_tangent(sweeps: Sweeps) -> tuple[Operand, Tensor] | None:
    """That of out and lse, if it is at hand and accurate enough."""
    t_out, t_lse = sweeps.problem.saved.out_tangent, sweeps.problem.saved.lse_tangent
    is_rounded = sweeps.dtype.itemsize == 2 and sweeps.problem.options.dropout_p > 0
    if t_out is None or t_lse is None or is_rounded:
        return None
    return as_operand(t_out, sweeps.dtype), present(in_float32(t_lse))


def find_tangent(sweeps: Sweeps, u: Direction, softmax: Softmax) -> tuple[Operand, Tensor]:
    t_out, t_lse = _new_working_out(sweeps), sweeps.new_statistic()
    tangent(sweeps, u, softmax, t_out, t_lse)
    return new_operand(t_out), t_lse
