"""The four passes, as sequences of kernel launches."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._problem import Inputs, Outputs, Problem, Results, all_zero, named, present
from . import kernels
from .launch import Sweeps, launch
from .operands import as_operand, tile_width, with_strides

_DELTA_TILE = 4096  # elements


class _Softmax(NamedTuple):
    """The forward pass's results, as the derivative kernels read them."""

    out: Tensor
    lse: Tensor  # only the peak score, if there is a log2_total
    log2_total: Tensor | None = None


def launch_pass(given: Problem) -> Results:
    def readable(tensor: Tensor) -> Tensor:
        """A tangent may come in another dtype than its primal, and statistics come transposed."""
        if tensor.dim() == 4:
            return as_operand(tensor.to(given.q.dtype))
        return tensor.mT.float().contiguous().mT

    problem = given.map_tensors(
        rows=readable,
        keys=readable,
    )
    problem = problem.with_options(scale=given.scale)  # padding changes the default
    sweeps, dim, v_dim = Sweeps(problem), given.q.shape[3], given.v.shape[3]
    if problem.cotangents:
        gradients = _pullback(sweeps)
        return {name: _cut(t, v_dim if name == "v" else dim) for name, t in gradients.items()}
    if problem.kind == "forward":
        out, lse, _ = _forward(sweeps, problem.q.dtype, split_lse=False)
    elif all_zero(problem.inputs[1]):
        return given.blank_results()
    else:
        out, lse = _tangent(sweeps, _softmax(sweeps), problem.q.dtype)
    return {"out": _cut(out, v_dim), "lse": lse}


def _cut(tensor: Tensor, dim: int) -> Tensor:
    return tensor if tensor.shape[3] == dim else tensor[..., :dim]


def _new_out(problem: Problem, dtype: torch.dtype) -> Tensor:
    q = problem.q
    return torch.empty((*q.shape[:3], problem.v.shape[3]), dtype=dtype, device=q.device)


def _new_statistic(problem: Problem) -> Tensor:
    batch, tokens, heads, _ = problem.q.shape
    return torch.empty((batch, heads, tokens), dtype=torch.float32, device=problem.q.device)


def _forward(sweeps: Sweeps, dtype: torch.dtype, split_lse: bool) -> _Softmax:
    problem = sweeps.problem
    log2_total = _new_statistic(problem) if split_lse else None
    softmax = _Softmax(_new_out(problem, dtype), _new_statistic(problem), log2_total)
    operands = with_strides(q=problem.q, k=problem.k, v=problem.v)
    sweeps.run("forward", kernels.forward, operands | softmax._asdict())
    return softmax


def _has_float_mask(problem: Problem) -> bool:
    return problem.mask is not None and problem.mask.is_floating_point()


def _saved_is_too_coarse(problem: Problem) -> bool:
    """A float mask can round the row's total out of lse. And dropout's factor is rounded into a
    half-precision out, whose products then fail to cancel in a row with one dominant key."""
    half = problem.q.dtype.itemsize == 2
    return _has_float_mask(problem) or (half and problem.options.dropout_p > 0)


def _working_dtype(problem: Problem) -> torch.dtype:
    """Of an out or a tangent that is computed only for a later kernel."""
    return torch.float32 if problem.options.dropout_p else problem.q.dtype


def _softmax(sweeps: Sweeps) -> _Softmax:
    problem = sweeps.problem
    if _saved_is_too_coarse(problem):
        return _forward(sweeps, _working_dtype(problem), _has_float_mask(problem))
    return _Softmax(present(problem.saved.out), present(problem.saved.lse))


def _scores_move(direction: Inputs) -> bool:
    return direction.q is not None or direction.k is not None


def _tangent(sweeps: Sweeps, softmax: _Softmax, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    problem = sweeps.problem
    (x, u), t_out, t_lse = problem.inputs, _new_out(problem, dtype), _new_statistic(problem)
    out = softmax.out if _scores_move(u) else None
    arguments = with_strides(q=x.q, k=x.k, v=x.v, tq=u.q, tk=u.k, tv=u.v, out=out)
    arguments.update(lse=softmax.lse, log2_total=softmax.log2_total, t_out=t_out, t_lse=t_lse)
    sweeps.run("tangent", kernels.tangent, arguments)
    return t_out, t_lse


def _delta(
    problem: Problem, tg: Outputs, out: Tensor, g: Tensor | None = None, t_out: Tensor | None = None
) -> Tensor:
    """r(tg.out out + g t_out) - tg.lse."""
    batch, tokens, heads, v_dim = out.shape
    rows = _DELTA_TILE // max(32, tile_width(v_dim))
    delta, tiles = _new_statistic(problem), -(-tokens // rows)
    arguments = with_strides(g=g, out=out, tg=tg.out, t_out=t_out)
    arguments.update(dlse=tg.lse, delta=delta, tiles=tiles, heads=heads, tokens=tokens)
    arguments.update(ROWS=rows, V_DIM=v_dim, V_WIDTH=tile_width(v_dim))
    launch(kernels.row_deltas, batch * heads * tiles, arguments, 4, 1)
    return delta


def _pullback(sweeps: Sweeps) -> Results:
    """dq, dk and dv, or their tangents."""
    problem = sweeps.problem
    x, saved = problem.inputs[0], problem.saved
    u, g, tg = Inputs(), Outputs(), problem.cotangents[-1]
    if problem.kind == "curvature" and not all_zero(problem.inputs[1]):
        u, g = problem.inputs[1], problem.cotangents[0]

    # A result that no term reaches is zero, and takes no sweep.
    through_scores = bool(problem.needs & {"q", "k"}) and not all_zero(u, tg)
    through_values = "v" in problem.needs and (_scores_move(u) or tg.out is not None)
    reached = {"q": through_scores, "k": through_scores, "v": through_values}
    results = {
        name: (torch.empty if reached[name] else torch.zeros)(
            t.shape, dtype=t.dtype, device=t.device
        )
        for name, t in named(x).items()
        if name in problem.needs
    }
    dq, dk, dv = map(results.get, "qkv")
    if not through_scores and not through_values:
        return results

    softmax = _softmax(sweeps)
    t_out = t_lse = delta = t_delta = None
    if _scores_move(u) or (u.v is not None and through_scores):
        t_out, t_lse = saved.out_tangent, saved.lse_tangent
        if t_out is None or t_lse is None or _saved_is_too_coarse(problem):
            t_out, t_lse = _tangent(sweeps, softmax, _working_dtype(problem))
    if through_scores:
        t_delta = _delta(problem, tg, softmax.out, g.out, t_out)
        delta = _delta(problem, g, softmax.out) if _scores_move(u) else None
    statistics = {
        "lse": softmax.lse,
        "log2_total": softmax.log2_total,
        "t_lse": t_lse if _scores_move(u) else None,
        "delta": delta,
        "t_delta": t_delta,
    }

    name = "backward" if all_zero(u) else "curvature"
    queries, keys = (x.q, g.out, u.q, tg.out), (x.k, x.v, u.k, u.v)
    for side, own, other, dx, dy in (
        ("dq", queries, keys, dq if through_scores else None, None),
        ("dk dv", keys, queries, dk if through_scores else None, dv if through_values else None),
    ):
        if dx is not None or dy is not None:
            names = "x", "y", "tx", "ty", "a", "b", "ta", "tb"
            arguments = with_strides(**dict(zip(names, own + other, strict=True)))
            arguments.update(statistics, dx=dx, dy=dy, BY_KEY=own is keys)
            sweeps.run(f"{name} {side}", kernels.pullback, arguments)
    return results
