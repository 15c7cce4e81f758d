"""The sweeps that give out and lse, or their tangents."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._mods.program import FAULT
from ..._problem import Inputs, Results, all_zero, present, term_name
from ..._torch_internals import assert_on_device
from ..lse_limits import LARGEST_LSE, may_have_approximate_lse
from . import kernels
from .arguments import Arguments, BiasTangent, Check, Operand, Retry, Search, Softmax
from .operands import ABSENT, as_mask, as_operand, in_float32, new_operand
from .sweeps import Sweeps

_NO_SOFTMAX, _NO_CHECK = Softmax(), Check()


class Mending(NamedTuple):
    """Another back end's results, of which a pass overwrites only the suspects'."""

    results: Results
    witness: Tensor | None  # one number; unless it is finite, every head is a suspect


class Primal(NamedTuple):
    """The forward pass's results, as the derivative kernels read them."""

    out: Operand
    redone: Operand  # the suspects' out, which only a tangent sweep reads
    softmax: Softmax


class Direction(NamedTuple):
    """The tangents of the inputs, as the kernels read them."""

    q: Operand
    k: Operand
    v: Operand
    bias: BiasTangent
    moves_scores: bool


STILL = Direction(ABSENT, ABSENT, ABSENT, BiasTangent(), moves_scores=False)


def read_direction(sweeps: Sweeps, u: Inputs) -> Direction:
    bias = BiasTangent(as_mask(u.mask, sweeps.batch, sweeps.keys), in_float32(u.slopes))
    moves_scores = not all_zero(u._replace(v=None))
    q, k, v = (as_operand(tangent, sweeps.dtype) for tangent in (u.q, u.k, u.v))
    return Direction(q, k, v, bias, moves_scores)


def check_of(lse: Tensor, limit: float = 0.0, witness: Tensor | None = None) -> Check:
    return Check(limit, lse, 0) if witness is None else Check(limit, witness, 1)


def new_search(sweeps: Sweeps, witness: Tensor | None = None) -> Search:
    """For the heads whose saved lse is of no use, and the parts of the others'."""
    lse = present(in_float32(sweeps.problem.saved.lse))
    suspects = sweeps.empty(sweeps.batch, sweeps.heads)
    found = Softmax(sweeps.new_statistic(), sweeps.new_statistic(), suspects)
    is_finer_than_tf32 = sweeps.dtype is torch.float32 and sweeps.precision != "tf32"
    check = check_of(lse, LARGEST_LSE[sweeps.dtype], witness)
    return Search(lse, found, check, heeds_mark=int(is_finer_than_tf32))


def find_suspects(sweeps: Sweeps, search: Search) -> None:
    arguments = {"search": search, "tokens": sweeps.queries}
    sweeps.run_small(kernels.find_suspects, sweeps.batch * sweeps.heads, arguments)


def forward(
    sweeps: Sweeps,
    out: Operand,
    lse: Tensor | None = None,
    *,
    softmax: Softmax = _NO_SOFTMAX,
    check: Check = _NO_CHECK,
    only_suspects: bool = False,
) -> None:
    """Writes `out`, and `lse` or else the parts of `softmax`."""
    may_fault = sweeps.stage is not None and sweeps.stage.fault is not None
    fault = sweeps.zeros(1, dtype=torch.int32) if may_fault else None
    arguments: Arguments = {"q": sweeps.q, "k": sweeps.k, "v": sweeps.v, "out": out, "lse": lse}
    arguments.update(fault=fault, softmax=softmax, check=check, only_suspects=int(only_suspects))
    sweeps.run("forward", kernels.forward, arguments)
    if fault is None:
        return
    if not fault.is_cpu:
        assert_on_device(fault == 0, FAULT)
    elif fault.any():
        raise IndexError(FAULT)


def tangent(sweeps: Sweeps, u: Direction, primal: Primal, t_out: Tensor, t_lse: Tensor) -> None:
    out, redone = (primal.out, primal.redone) if u.moves_scores else (ABSENT, ABSENT)
    arguments: Arguments = {"q": sweeps.q, "k": sweeps.k, "v": sweeps.v}
    arguments.update(tq=u.q, tk=u.k, tv=u.v, t_bias=u.bias, t_out=new_operand(t_out), t_lse=t_lse)
    arguments.update(out=out, redone=redone, softmax=primal.softmax)
    sweeps.run("tangent", kernels.tangent, arguments | {"only_suspects": 0})
    if u.moves_scores:
        sweeps.run("tangent", kernels.tangent, arguments | {"only_suspects": 1})


def fused_tangent(sweeps: Sweeps, u: Direction, results: Results) -> None:
    """Writes both terms of out and lse."""
    arguments: Arguments = {"q": sweeps.q, "k": sweeps.k, "v": sweeps.v}
    arguments.update(tq=u.q, tk=u.k, tv=u.v, t_bias=u.bias, SCORES_MOVE=u.moves_scores)
    arguments.update(t_out=new_operand(results["out"]), t_lse=results["lse"])
    arguments.update(out=new_operand(results[term_name("out", 0)]))
    arguments.update(lse=results[term_name("lse", 0)])
    retry = Retry(sweeps.new_statistic(), sweeps.new_statistic(), LARGEST_LSE[sweeps.dtype])
    launches = [{"only_suspects": 0, "retry": retry}]
    if u.moves_scores:
        launches += [{"only_suspects": 1, "retry": retry._replace(resumes=n)} for n in (0, 1)]
    for changes in launches:
        sweeps.run("fused tangent", kernels.fused_tangent, arguments | changes)


def saved_is_too_coarse(sweeps: Sweeps) -> bool:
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
    return sweeps.empty(sweeps.batch, sweeps.queries, sweeps.heads, sweeps.v_dim.SIZE, dtype=dtype)


def find_primal(sweeps: Sweeps, for_tangent: bool) -> Primal:
    """Unless it is `for_tangent`, the suspects' parts are left to the pullback's sweep by query."""
    search = new_search(sweeps)
    find_suspects(sweeps, search)
    softmax, redone = search.found, ABSENT
    redoes_all = saved_is_too_coarse(sweeps)
    if redoes_all or for_tangent:
        redone = new_operand(_new_working_out(sweeps))
        forward(sweeps, redone, softmax=softmax, only_suspects=not redoes_all)
    out = redone if redoes_all else as_operand(sweeps.problem.saved.out, sweeps.dtype)
    return Primal(out, redone, softmax)


def saved_tangent(sweeps: Sweeps) -> tuple[Operand, Tensor] | None:
    """That of out and lse, if it is at hand and accurate enough."""
    t_out, t_lse = sweeps.problem.saved.out_tangent, sweeps.problem.saved.lse_tangent
    is_rounded = sweeps.dtype.itemsize == 2 and sweeps.problem.options.dropout_p > 0
    if t_out is None or t_lse is None or is_rounded:
        return None
    return as_operand(t_out, sweeps.dtype), present(in_float32(t_lse))


def find_tangent(sweeps: Sweeps, u: Direction, primal: Primal) -> tuple[Operand, Tensor]:
    t_out, t_lse = _new_working_out(sweeps), sweeps.new_statistic()
    tangent(sweeps, u, primal, t_out, t_lse)
    return new_operand(t_out), t_lse
