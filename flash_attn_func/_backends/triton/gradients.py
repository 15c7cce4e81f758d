"""The backward and curvature passes. kernels/pullback.py has their formulas and notation."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._problem import Inputs, Outputs, Problem, Results, all_zero, named, present, term_name
from . import bias_gradients, captured, kernels, outputs
from .arguments import Arguments, BiasGradients, Deltas, Operand, Search, Softmax
from .bias_gradients import MatrixGradient
from .operands import ABSENT, as_operand, in_float32, new_operand, without_padding
from .outputs import STILL, Mending
from .sweeps import Sweeps

_OPERANDS = {"q", "k", "v"}
_DQ_0, _DK_0, _DV_0 = (term_name(name, 0) for name in "qkv")
_DELTA_TILE = 4096  # elements
_FEWEST_VISITS = 8  # tiles that a program must be left with for a kv head to be shared out
_NO_INPUTS, _NO_OUTPUTS, _NO_SEARCH, _NO_BIAS = Inputs(), Outputs(), Search(), BiasGradients()


def pull_back(problem: Problem, mending: Mending | None = None) -> Results:
    """The gradients, or their tangents. One that no term reaches is zero, and takes no sweep."""
    u, g, tg = _NO_INPUTS, _NO_OUTPUTS, problem.cotangents[-1]
    is_moving = problem.kind == "curvature" and not all_zero(problem.inputs[1])
    if is_moving:
        u, g = problem.inputs[1], problem.cotangents[0]
    mask_form = bias_gradients.wanted_mask_form(problem)

    swept = set(problem.needs)
    if not is_moving and tg.out is None and tg.lse is None:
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


def _input_of(result: str) -> str:
    return result.partition(".")[0]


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
        if sweeps.problem.earlier_terms:
            self._name = "fused curvature"
        self._mask_form = bias_gradients.wanted_mask_form(sweeps.problem)
        self._u = outputs.read_direction(sweeps, u) if is_moving else STILL
        self._g, self._tg = as_operand(g.out, sweeps.dtype), as_operand(tg.out, sweeps.dtype)
        self._dlse, self._t_dlse = in_float32(g.lse), in_float32(tg.lse)
        found = mending.results if mending else sweeps.new_results(frozenset(wanted & _OPERANDS))
        self._gradients = {
            name: as_operand(x, sweeps.dtype)
            for name, x in found.items()
            if _input_of(name) in wanted & _OPERANDS
        }
        for name in captured.with_gradients(sweeps.stage) if sweeps.stage else ():
            shape = named(sweeps.problem.inputs[0])[name].shape
            sweeps.captured_gradients[name] = sweeps.zeros(*shape, dtype=torch.float64)
        self._softmax, self._deltas = self._statistics()

    def run(self) -> Results:
        results, problem = self._by_query() | self._by_key(), self._sweeps.problem
        given = problem.inputs[0].captured or {}
        for name, total in self._sweeps.captured_gradients.items():
            results[name] = total.to(given[name].dtype)
        for name, gradient in self._gradients.items():
            results[name] = without_padding(
                gradient.tensor, getattr(problem, _input_of(name)).shape[3]
            )
        return results

    def _statistics(self) -> tuple[Softmax, Deltas]:
        """The sweep by query replaces a suspect's."""
        sweeps, u = self._sweeps, self._u
        through_scores = self._wanted != {"v"}
        if self._mending is not None:
            search = outputs.new_search(sweeps, self._mending.witness)
            outputs.find_suspects(sweeps, search)
            t_delta = sweeps.new_statistic() if through_scores else None
            return search.found, Deltas(t_lse=None, delta=None, t_delta=t_delta)
        needs_tangent = u.moves_scores or (u.v is not ABSENT and through_scores)
        at_hand = outputs.saved_tangent(sweeps) if needs_tangent else None
        lacks_tangent = needs_tangent and at_hand is None
        if lacks_tangent or not through_scores or outputs.saved_is_too_coarse(sweeps):
            search, primal = _NO_SEARCH, outputs.find_primal(sweeps, for_tangent=lacks_tangent)
            out, softmax = primal.out, primal.softmax
            if lacks_tangent:
                at_hand = outputs.find_tangent(sweeps, u, primal)
        else:  # no sweep needs the suspects yet, so the kernel of the deltas finds them
            search = outputs.new_search(sweeps)
            out, softmax = as_operand(sweeps.problem.saved.out, sweeps.dtype), search.found
        t_out, t_lse = at_hand or (ABSENT, None)
        delta = t_delta = None
        if through_scores:
            t_delta = self._delta(self._t_dlse, self._tg, out, self._g, t_out, search)
            delta = self._delta(self._dlse, self._g, out) if u.moves_scores else None
        return softmax, Deltas(t_lse if u.moves_scores else None, delta, t_delta)

    def _delta(
        self,
        dlse: Tensor | None,
        tg: Operand,
        out: Operand,
        g: Operand = ABSENT,
        t_out: Operand = ABSENT,
        search: Search = _NO_SEARCH,
    ) -> Tensor:
        """r(tg out + g t_out) - dlse."""
        sweeps = self._sweeps
        rows = _DELTA_TILE // max(32, sweeps.v_dim.WIDTH)
        delta, tiles = sweeps.new_statistic(), -(-sweeps.queries // rows)
        arguments: Arguments = {"g": g, "tg": tg, "t_out": t_out, "out": out, "search": search}
        arguments.update(dlse=dlse, delta=delta, heads=sweeps.heads, tokens=sweeps.queries)
        arguments.update(tiles=tiles, v_dim=sweeps.v_dim, ROWS=rows)
        sweeps.run_small(kernels.row_deltas, sweeps.batch * sweeps.heads * tiles, arguments)
        return delta

    def _by_query(self) -> Results:
        """Writes dq and the suspects' statistics, and returns the other gradients it finds."""
        sweeps, u, sweep = self._sweeps, self._u, f"{self._name} dq"
        dq, to_captured = self._gradients.get("q", ABSENT), bool(sweeps.captured_gradients)
        slope_terms = sweeps.new_statistic() if "slopes" in self._wanted else None
        mask_gradient = MatrixGradient(sweeps, sweep) if self._mask_form == "matrix" else None
        has_no_result = dq is ABSENT and slope_terms is None and not (mask_gradient or to_captured)
        arguments: Arguments = {"x": sweeps.q, "y": self._g, "tx": u.q, "ty": self._tg}
        arguments.update(a=sweeps.k, b=sweeps.v, ta=u.k, tb=u.v, dx=dq, dy=ABSENT)
        arguments.update(dx_0=self._gradients.get(_DQ_0, ABSENT), dy_0=ABSENT)
        d_bias = _NO_BIAS if slope_terms is None else BiasGradients(slopes=slope_terms)
        arguments.update(t_bias=u.bias, d_bias=d_bias)
        deltas = self._deltas._replace(dlse=self._dlse, t_dlse=self._t_dlse)
        arguments.update(softmax=self._softmax, deltas=deltas, members=1, TO_CAPTURED=to_captured)
        arguments.update(only_suspects=int(has_no_result or self._mending is not None))
        results = {}
        if mask_gradient is None:
            sweeps.run(sweep, kernels.pullback, arguments)
        else:
            for turn, matrices in mask_gradient.rounds():
                arguments["d_bias"] = BiasGradients(turn, slope_terms)
                sweeps.run(sweep, kernels.pullback, arguments, matrices=matrices)
            results["mask"] = mask_gradient.result()
        if slope_terms is not None:
            results["slopes"] = bias_gradients.summed_to_slopes(sweeps, slope_terms)
        return results

    def _by_key(self) -> Results:
        """Writes dk and dv, and returns the mask's gradient if this sweep finds it."""
        sweeps, u, sweep = self._sweeps, self._u, f"{self._name} dk dv"
        parts = totals = {n: t for n, t in self._gradients.items() if _input_of(n) != "q"}
        key_sums = None
        if self._mask_form == "keys":
            key_sums = sweeps.empty(sweeps.batch, sweeps.heads, 2, sweeps.keys)
        if not totals and key_sums is None:
            return {}

        shares = self._shares_of_a_kv_head(sweep)
        own_heads = sweeps.kv_heads * shares
        if shares > 1:
            parts = {name: self._new_shares(x.tensor, own_heads) for name, x in totals.items()}
        arguments: Arguments = {"x": sweeps.k, "y": sweeps.v, "tx": u.k, "ty": u.v}
        arguments.update(a=sweeps.q, b=self._g, ta=u.q, tb=self._tg)
        arguments.update(dx=parts.get("k", ABSENT), dy=parts.get("v", ABSENT))
        arguments.update(dx_0=parts.get(_DK_0, ABSENT), dy_0=parts.get(_DV_0, ABSENT))
        d_bias = _NO_BIAS if key_sums is None else BiasGradients(key_sums=key_sums)
        arguments.update(t_bias=u.bias, d_bias=d_bias)
        arguments.update(softmax=self._softmax, deltas=self._deltas, TO_CAPTURED=False)
        arguments.update(members=sweeps.heads // own_heads)
        arguments.update(only_suspects=int(self._mending is not None))
        sweeps.run(sweep, kernels.pullback, arguments, own_heads)
        if shares > 1:
            for name, total in totals.items():
                torch.sum(parts[name].tensor.unflatten(2, (-1, shares)), 3, out=total.tensor)
        if key_sums is None:
            return {}
        return {"mask": bias_gradients.summed_to_mask(key_sums, present(sweeps.problem.mask))}

    def _new_shares(self, total: Tensor, heads: int) -> Operand:
        return new_operand(total.new_empty((*total.shape[:2], heads, total.shape[3])))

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
