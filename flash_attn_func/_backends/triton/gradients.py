"""The backward and curvature passes. kernels/pullback.py has their formulas and notation."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._problem import Inputs, Outputs, Problem, Results, all_zero, named, present
from . import bias_gradients, captured, kernels
from .bias_gradients import MatrixGradient
from .operands import (
    ABSENT,
    Arguments,
    Operand,
    as_operand,
    in_float32,
    new_operand,
    tile_width,
    with_strides,
    without_padding,
)
from .outputs import Mending, Softmax, find_softmax, find_tangent, read_direction, saved_tangent
from .sweeps import Sweeps

_DELTA_TILE = 4096  # elements
_FEWEST_VISITS = 8  # tiles that a program must be left with for a kv head to be shared out
_NO_RESULTS: Arguments = {
    **dict.fromkeys(("d_slopes", "d_key_bias", "d_mask", "dlse", "t_dlse")),
    **dict.fromkeys(("run", "round_first", "round_size", "members"), 1),
    "ADD_TO_MASK": False,
    "TO_CAPTURED": False,
}


def pull_back(problem: Problem, mending: Mending | None = None) -> Results:
    """The gradients, or their tangents. One that no term reaches is zero, and takes no sweep."""
    u, g, tg = Inputs(), Outputs(), problem.cotangents[-1]
    is_moving = problem.kind == "curvature" and not all_zero(problem.inputs[1])
    if is_moving:
        u, g = problem.inputs[1], problem.cotangents[0]
    mask_form = bias_gradients.wanted_mask_form(problem)

    swept = set(problem.needs)
    if not is_moving and all_zero(tg):
        swept.clear()
    if tg.out is None and all_zero(u._replace(v=None)):
        swept.discard("v")
    if mask_form == "queries":
        swept.discard("mask")

    results = {}
    if swept:  # a vendor's float32 kernel ignores the TF32 setting, and so must what mends it
        sweeps = Sweeps(problem, may_round=mending is None)
        results = _Pullback(sweeps, swept, u, g, tg, is_moving, mending).run()
    if mask_form == "queries" and tg.lse is not None:
        results["mask"] = bias_gradients.gradient_by_query(problem, tg.lse)
    for name in problem.needs - results.keys():
        like = named(problem.inputs[0])[name]
        results[name] = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
    return results


class _Pullback:
    """A sweep by query, a sweep by key, and the statistics that both read."""

    def __init__(
        self,
        sweeps: Sweeps,
        wanted: set[str],
        u: Inputs,
        g: Outputs,
        tg: Outputs,
        is_moving: bool,
        mending: Mending | None,
    ) -> None:
        self._sweeps, self._wanted, self._mending = sweeps, wanted, mending
        self._name = "curvature" if is_moving else "backward"
        self._mask_form = bias_gradients.wanted_mask_form(sweeps.problem)
        self._u = read_direction(sweeps, u)
        self._g, self._tg = as_operand(g.out, sweeps.dtype), as_operand(tg.out, sweeps.dtype)
        self._dlse, self._t_dlse = in_float32(g.lse), in_float32(tg.lse)
        if mending is None:
            self._gradients = sweeps.new_results(frozenset(wanted & {"q", "k", "v"}))
        else:
            given = mending.results
            self._gradients = {
                n: present(as_operand(given[n], sweeps.dtype).tensor) for n in wanted
            }
        inputs = named(sweeps.problem.inputs[0])
        self._captured = {
            name: sweeps.zeros(*inputs[name].shape, dtype=torch.float64)
            for name in (captured.with_gradients(sweeps.stage) if sweeps.stage else ())
        }
        self._shared = _NO_RESULTS | self._u.bias | self._statistics()
        self._shared |= captured.tensor_arguments(self._captured, "gradient", sweeps.batch)

    def run(self) -> Results:
        results, problem = self._by_query() | self._by_key(), self._sweeps.problem
        given = problem.inputs[0].captured or {}
        results |= {name: total.to(given[name].dtype) for name, total in self._captured.items()}
        for name, gradient in self._gradients.items():
            results[name] = without_padding(gradient, getattr(problem, name).shape[3])
        return results

    def _statistics(self) -> Arguments:
        sweeps, u = self._sweeps, self._u
        through_scores = self._wanted != {"v"}
        needs_tangent = u.moves_scores or (u.v is not ABSENT and through_scores)
        at_hand = saved_tangent(sweeps) if needs_tangent else None
        softmax = find_softmax(sweeps, needs_tangent and at_hand is None, self._mending)
        t_out, t_lse, delta, t_delta = ABSENT, None, None, None
        if needs_tangent:
            t_out, t_lse = at_hand or find_tangent(sweeps, u, softmax)
        if through_scores:
            t_delta = self._delta(self._t_dlse, self._tg, softmax, self._g, t_out)
            delta = self._delta(self._dlse, self._g, softmax) if u.moves_scores else None
        return {
            **softmax.parts,
            **softmax.suspects,
            "t_lse": t_lse if u.moves_scores else None,
            "delta": delta,
            "t_delta": t_delta,
        }

    def _delta(
        self,
        dlse: Tensor | None,
        tg: Operand,
        softmax: Softmax,
        g: Operand = ABSENT,
        t_out: Operand = ABSENT,
    ) -> Tensor:
        """r(tg out + g t_out) - dlse. The sweep by query replaces a suspect's."""
        if self._mending is not None:
            return self._sweeps.new_statistic()
        sweeps, width = self._sweeps, tile_width(self._sweeps.v_dim)
        rows = _DELTA_TILE // max(32, width)
        delta, tiles = sweeps.new_statistic(), -(-sweeps.queries // rows)
        arguments = with_strides(g=g, tg=tg, t_out=t_out, out=softmax.out)
        arguments.update(dlse=dlse, delta=delta, heads=sweeps.heads, tokens=sweeps.queries)
        arguments.update(tiles=tiles, ROWS=rows, V_DIM=sweeps.v_dim, V_WIDTH=width)
        sweeps.run_small(kernels.row_deltas, sweeps.batch * sweeps.heads * tiles, arguments)
        return delta

    def _by_query(self) -> Results:
        """Writes dq and the suspects' statistics, and returns the other gradients it finds."""
        sweeps, u, sweep = self._sweeps, self._u, f"{self._name} dq"
        dq = self._gradients.get("q")
        slope_terms = sweeps.new_statistic() if "slopes" in self._wanted else None
        mask_gradient = MatrixGradient(sweeps, sweep) if self._mask_form == "matrix" else None
        arguments = self._shared | with_strides(
            x=sweeps.q, y=self._g, tx=u.q, ty=self._tg, dx=new_operand(dq), dy=ABSENT,
            a=sweeps.k, b=sweeps.v, ta=u.k, tb=u.v,
        )  # fmt: skip
        arguments.update(d_slopes=slope_terms, dlse=self._dlse, t_dlse=self._t_dlse, BY_KEY=False)
        if dq is None and slope_terms is None and mask_gradient is None and not self._captured:
            arguments.update(only_suspects=1)
        arguments.update(TO_CAPTURED=bool(self._captured))
        results = {}
        if mask_gradient is None:
            sweeps.run(sweep, kernels.pullback, arguments)
        else:
            for turn in mask_gradient.rounds():
                sweeps.run(sweep, kernels.pullback, arguments | turn.arguments, turn.matrices)
            results["mask"] = mask_gradient.result()
        if slope_terms is not None:
            results["slopes"] = bias_gradients.summed_to_slopes(sweeps, slope_terms)
        return results

    def _by_key(self) -> Results:
        """Writes dk and dv, and returns the mask's gradient if this sweep finds it."""
        sweeps, u, sweep = self._sweeps, self._u, f"{self._name} dk dv"
        parts = totals = {name: t for name, t in self._gradients.items() if name != "q"}
        key_sums = None
        if self._mask_form == "keys":
            key_sums = sweeps.empty(sweeps.batch, sweeps.heads, 2, sweeps.keys)
        if not totals and key_sums is None:
            return {}

        shares = self._shares_of_a_kv_head(sweep)
        own_heads = sweeps.kv_heads * shares
        if shares > 1:
            parts = {
                name: sweeps.empty(*total.shape[:2], own_heads, total.shape[3], dtype=total.dtype)
                for name, total in totals.items()
            }
        arguments = self._shared | with_strides(
            x=sweeps.k, y=sweeps.v, tx=u.k, ty=u.v,
            dx=new_operand(parts.get("k")), dy=new_operand(parts.get("v")),
            a=sweeps.q, b=self._g, ta=u.q, tb=self._tg,
        )  # fmt: skip
        members = sweeps.heads // own_heads
        arguments.update(d_key_bias=key_sums, own_heads=own_heads, members=members, BY_KEY=True)
        sweeps.run(sweep, kernels.pullback, arguments)
        if shares > 1:
            for name, total in totals.items():
                torch.sum(parts[name].unflatten(2, (-1, shares)), 3, out=total)
        if key_sums is None:
            return {}
        return {"mask": bias_gradients.summed_to_mask(key_sums, present(sweeps.problem.mask))}

    def _shares_of_a_kv_head(self, sweep: str) -> int:
        """Few kv heads would leave most of the GPU idle, so several programs share out the query
        heads of each. Two for each processor even out the unequal loops of a causal mask."""
        sweeps, group = self._sweeps, self._sweeps.heads // self._sweeps.kv_heads
        if group == 1 or self._mending is not None:  # the sum of shares would reach every head
            return 1
        config = sweeps.candidates(sweep)[0]
        programs = sweeps.batch * sweeps.kv_heads * -(-sweeps.keys // config.own)
        most = min(group, group * sweeps.queries // (config.other * _FEWEST_VISITS))
        divisors = [1] + [count for count in range(2, most + 1) if group % count == 0]
        enough = (count for count in divisors if programs * count >= 2 * sweeps.target.processors)
        return next(enough, divisors[-1])
