"""Runs a small problem on a back end, and on the tiled engine in float64 on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._problem import AUXILIARY, ROLES, Outputs, Problem, Results, Saved, grouped, named
from ..._torch_internals import plain_tensor_ops
from ..protocol import Declined
from ..tolerances import size_of
from . import dropout
from .comparison import Fault, errors_as_faults, require_close, uses_tf32
from .isolation import borrowed_generator
from .recipe import Recipe
from .sample import converted, sample, with_a_common_score, with_a_nan_query

# A mask's or a slope's gradient sums the errors of many pairs, and may itself cancel to zero.
_ALLOWANCE_FOR_SUMS = 4.0
# Times the tiled engine's own error in float32, which a score_mod can make as large as it likes.
_ALLOWANCE_FOR_PROGRAMS = 8.0


class Contestants(NamedTuple):
    """The first two take a back end's name."""

    why_not: Callable[[str, Problem], str | None]
    run: Callable[[str, Problem], Results]
    run_tiled: Callable[[Problem], Results]


def run_trial(
    name: str, recipes: Sequence[Recipe], call: Problem, contestants: Contestants
) -> None:
    """Raises Fault, or Declined if nothing could be compared."""
    trial = _Trial(name, call.q.device, contestants)
    draws_dropout, reasons = call.options.kernel_dropout, []
    for recipe in recipes:
        problem = sample(recipe, call).with_options(backend=name)
        if reason := contestants.why_not(name, trial.on_device(problem)):
            reasons.append(reason)
            continue
        try:
            if not draws_dropout:
                return trial.compare_passes(problem)
            trial.compare_step_with_dropout(problem)
        except Fault as fault:
            queries, keys = ("+".join(map(str, side)) for side in recipe.lengths)
            raise Fault(f"for {queries} queries and {keys} keys, {fault}") from None
    if len(reasons) == len(recipes):
        raise Declined(f"on a small problem {reasons[0]}")


class _Trial(NamedTuple):
    name: str
    device: torch.device
    contestants: Contestants

    def on_device(self, problem: Problem) -> Problem:
        return converted(problem, lambda tensor: tensor.to(self.device, copy=True))

    def actual(self, problem: Problem) -> Results:
        placed = self.on_device(problem)  # an earlier error on the device surfaces here
        with errors_as_faults(), plain_tensor_ops(placed.q):
            if problem.options.kernel_dropout:
                with borrowed_generator(self.device):
                    results = self.contestants.run(self.name, placed)
            else:
                results = self.contestants.run(self.name, placed)
            return {name: results[name].cpu() for name in problem.result_names}

    def expected(self, problem: Problem, dtype: torch.dtype = torch.float64) -> Results:
        exact = converted(problem, lambda t: t.to(dtype) if t.is_floating_point() else t)
        try:
            return self.contestants.run_tiled(exact._replace(return_dmask=False))
        except Exception as error:
            raise Declined(f"the tiled engine raised {type(error).__name__}: {error}") from None

    def compare_passes(self, problem: Problem) -> None:
        self._compare_pass(problem)
        if problem.options.program is not None or problem.scale == 0:
            return
        if problem.earlier_terms and not problem.cotangents:  # it reads no saved lse
            self._compare_pass(with_a_nan_query(problem))
        elif problem.kind != "forward" and uses_tf32(problem.q.dtype):
            self._compare_pass(with_a_common_score(problem))

    def _compare_pass(self, problem: Problem) -> None:
        problem = problem._replace(saved=self._saved(problem))
        expected = self.expected(problem)  # first, so that no kernel meets a program's bad index
        rounded = None if problem.options.program is None else self.expected(problem, torch.float32)
        _compare(problem, self.actual(problem), expected, rounded)
        if self.name == "triton" and problem.saved.lse is not None:
            # Other code serves a head whose lse is too large to trust, and must not read it.
            saved = problem.saved._replace(lse=problem.saved.lse + 1e5)
            _compare(problem, self.actual(problem._replace(saved=saved)), expected, rounded)

    def _saved(self, problem: Problem) -> Saved:
        """The tiled engine's, since a derivative may follow any back end's forward pass."""
        wanted = named(problem.saved)
        if not wanted:
            return problem.saved
        earlier = problem._replace(
            saved=Saved(), cotangents=(), needs=frozenset(), earlier_terms=()
        )
        found = self.expected(earlier._replace(inputs=problem.inputs[:1]))
        if wanted.keys() - found.keys():
            tangent = earlier._replace(inputs=problem.inputs[:2], saved=grouped(Saved, found))
            found |= {f"{name}_tangent": tensor for name, tensor in self.expected(tangent).items()}
        return grouped(Saved, {name: like.copy_(found[name]) for name, like in wanted.items()})

    def compare_step_with_dropout(self, forward: Problem) -> None:
        """Choosing this forward pass commits the call to the same kernel's backward pass."""
        results = self.actual(forward)
        kept = dropout.kept_weights(forward, self.actual)
        dout = _direction(results["out"])
        outputs, gradients = dropout.expected_step(forward, kept, dout, self.expected)
        _compare(forward, results, outputs)
        backward = forward._replace(
            saved=Saved(results["out"], results["lse"], rng_state=results["rng_state"]),
            cotangents=(Outputs(dout),),
            needs=frozenset(gradients),
            return_dmask=False,
        )
        _compare(backward, self.actual(backward), gradients)


def _direction(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(1)).to(like.dtype)


def _compare(
    problem: Problem, actual: Results, expected: Results, rounded: Results | None = None
) -> None:
    """`rounded` is the tiled engine's result in float32."""
    for name in problem.result_names:
        if name in AUXILIARY:
            continue
        size, (result, _, term) = size_of(expected[name]), name.partition(".")
        if result == "lse" and (problem.kind == "forward" or term == "0"):
            size = 1.0  # its error is a relative one in every weight
        elif ROLES.get(result) not in ("rows", "keys", "statistics"):
            size = _ALLOWANCE_FOR_SUMS * max(1.0, size)
        label = f"d{name}" if problem.cotangents else name
        slack = 0.0
        if rounded is not None:
            error = (rounded[name] - expected[name]).nan_to_num(0.0, 0.0, 0.0).abs().max()
            slack = _ALLOWANCE_FOR_PROGRAMS * float(error)
        require_close(label, actual[name], expected[name], problem.q.dtype, size, slack)
