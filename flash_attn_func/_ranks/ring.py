"""Runs any pass around a ring. The derivative rules need nothing else, so every order follows."""

from __future__ import annotations

import zlib

import torch
import torch.distributed as dist

from .._backends import jets
from .._problem import Outputs, Problem, Results, present, term_name
from .._torch_internals.process_groups import group_named
from .agreement import dtype_and_shape, require_agreement
from .circulation import travelling_operands
from .pull import pull
from .push import Run, Whole, push
from .schedule import Ring


def run_in_ring(problem: Problem, run: Run) -> Results:
    """`run` computes a pass on this rank alone."""
    assert problem.options.ring is not None
    group, saved = group_named(problem.options.ring), _saved_results(problem)
    if Ring.of(problem).checks_ranks:
        _require_one_pass(group, problem, saved is not None)
    if not problem.cotangents:
        return _as_results(problem, push(group, problem, run))
    heads = problem.q.shape[-2]
    cotangents = [
        Outputs(out, None if lse is None else lse[..., :heads, :])
        for out, lse in problem.cotangents
    ]
    problem = problem._replace(cotangents=tuple(cotangents))
    return pull(group, problem, saved or push(group, problem, run), run)


def _saved_results(problem: Problem) -> Whole | None:
    """Every term of out and lse, if the pass needs them and has them."""
    saved, terms, heads = problem.saved, len(problem.inputs), problem.q.shape[-2]
    out, lse = [saved.out, saved.out_tangent][:terms], [saved.lse, saved.lse_tangent][:terms]
    if not problem.cotangents or terms > 2 or any(x is None for x in out + lse):
        return None
    lost = present(saved.lse)[..., heads:, :]
    return Whole(out, jets.linear(lambda x: x[..., :heads, :], lse), lost)


def _as_results(problem: Problem, whole: Whole) -> Results:
    def of_term(s: int) -> Results:
        lost = torch.zeros_like(whole.lost) if s else whole.lost
        lse = torch.cat([present(whole.lse[s]), lost], -2)
        return {"out": present(whole.out[s]).to(problem.q.dtype), "lse": lse}

    results = of_term(len(problem.inputs) - 1)
    for s in problem.earlier_terms:
        results |= {term_name(name, s): result for name, result in of_term(s).items()}
    return results


def _require_one_pass(group: dist.ProcessGroup, problem: Problem, has_results: bool) -> None:
    """Ranks whose losses or backward passes differ in kind may ask for different ones."""
    axis, order = len(problem.batch_shape), len(problem.inputs).bit_length() - 1
    returning = [name for name in problem.result_names if name.partition(".")[0] in ("k", "v")]
    sent = [
        f"term {slot.term} of {slot.name}, {dtype_and_shape(x, axis)}"
        for slot, x in travelling_operands(problem).items()
    ]
    facts = {
        "the derivative to take": f"a {problem.kind} pass in {order} directions",
        "the gradients of k and v to take": returning,
        "whether the output's tangent is at hand": has_results,
        "the lengths, as a checksum": zlib.crc32(repr(problem.options.ring_fields).encode()),
        "the tensors to send": "; ".join(sent),
    }
    require_agreement([group], facts, problem.q)
