"""The sweeps that give out and lse, or their tangents."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._problem import Inputs, all_zero, present
from ..._program import FAULT
from ..._torch_internals import assert_on_device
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


class Softmax(NamedTuple):
    """The forward pass's results, as the derivative kernels read them."""

    out: Operand
    lse: Tensor  # only the peak score, if there is a log2_total
    log2_total: Tensor | None = None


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


def forward(sweeps: Sweeps, out: Tensor, lse: Tensor, log2_total: Tensor | None = None) -> None:
    arguments = with_strides(q=sweeps.q, k=sweeps.k, v=sweeps.v, out=new_operand(out))
    may_fault = sweeps.stage is not None and sweeps.stage.fault is not None
    fault = sweeps.zeros(1, dtype=torch.int32) if may_fault else None
    arguments.update(lse=lse, log2_total=log2_total, fault=fault)
    sweeps.run("forward", kernels.forward, arguments)
    if fault is None:
        return
    if not fault.is_cpu:
        assert_on_device(fault == 0, FAULT)
    elif fault.any():
        raise IndexError(FAULT)


def tangent(sweeps: Sweeps, u: Direction, softmax: Softmax, t_out: Tensor, t_lse: Tensor) -> None:
    out = softmax.out if u.moves_scores else ABSENT
    arguments = with_strides(q=sweeps.q, k=sweeps.k, v=sweeps.v, tq=u.q, tk=u.k, tv=u.v)
    arguments.update(with_strides(out=out, t_out=new_operand(t_out)))
    arguments.update(u.bias, lse=softmax.lse, log2_total=softmax.log2_total, t_lse=t_lse)
    sweeps.run("tangent", kernels.tangent, arguments)


def _saved_is_too_coarse(sweeps: Sweeps) -> bool:
    """A float mask or a score_mod can round the row's total out of lse. And dropout's factor is
    rounded into a half out, whose products then fail to cancel in a row with one dominant key."""
    is_half = sweeps.dtype.itemsize == 2
    return sweeps.has_scores_of_any_size or (is_half and sweeps.problem.options.dropout_p > 0)


def _new_working_outputs(sweeps: Sweeps) -> tuple[Tensor, Tensor]:
    """An out and an lse, or their tangents, that are computed only for a later kernel."""
    dtype = torch.float32 if sweeps.problem.options.dropout_p else sweeps.dtype
    out = sweeps.empty(sweeps.batch, sweeps.queries, sweeps.heads, sweeps.v_dim, dtype=dtype)
    return out, sweeps.new_statistic()


def find_softmax(sweeps: Sweeps) -> Softmax:
    if not _saved_is_too_coarse(sweeps):
        saved = sweeps.problem.saved
        return Softmax(as_operand(saved.out, sweeps.dtype), present(in_float32(saved.lse)))
    out, lse = _new_working_outputs(sweeps)
    log2_total = sweeps.new_statistic() if sweeps.has_scores_of_any_size else None
    forward(sweeps, out, lse, log2_total)
    return Softmax(new_operand(out), lse, log2_total)


def find_tangent(sweeps: Sweeps, u: Direction, softmax: Softmax) -> tuple[Operand, Tensor]:
    t_out, t_lse = sweeps.problem.saved.out_tangent, sweeps.problem.saved.lse_tangent
    if t_out is not None and t_lse is not None and not _saved_is_too_coarse(sweeps):
        return as_operand(t_out, sweeps.dtype), present(in_float32(t_lse))
    t_out, t_lse = _new_working_outputs(sweeps)
    tangent(sweeps, u, softmax, t_out, t_lse)
    return new_operand(t_out), t_lse
