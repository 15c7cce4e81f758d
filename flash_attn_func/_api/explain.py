"""`explain`: which back end would run each pass of a call, and why the others would not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._backends import registry, selection
from .._interface.arguments import dense_request, packed_request
from .._interface.dropout import with_dropout_source
from .._problem import Inputs, Outputs, Problem, Saved, grouped, named


@dataclass(frozen=True)
class Choice:
    """The back end for one pass, None if the pass would raise, and every other one's reason."""

    backend: str | None
    declined: dict[str, str]


@dataclass(frozen=True)
class Explanation:
    """A Choice for each of "forward", "backward", "tangent" and "curvature". Print it."""

    passes: dict[str, Choice]

    @property
    def backend(self) -> str | None:
        return self.passes["forward"].backend

    @property
    def declined(self) -> dict[str, str]:
        return self.passes["forward"].declined

    def __str__(self) -> str:
        lines = []
        for kind, choice in self.passes.items():
            lines.append(f"{kind}: {choice.backend or 'no back end'}")
            lines += [f"  not {name}: {reason}" for name, reason in choice.declined.items()]
        return "\n".join(lines)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Explanation:
    """Say which back ends would serve this call, without running it or drawing random numbers.

    The options are those of `flash_attn_func`, or of `flash_attn_varlen_func` if they include
    `cu_seqlens_q`. Derivatives are taken in q, k and v, and in any option that requires grad.
    On a GPU, a back end that has not had its probe yet is expected to pass it.

    It reads no tensor values, so it cannot foresee a Triton kernel that does not fit the device, or
    values that torch's CPU kernel hands to the tiled engine.

    Returns:
        A report to print. Its `passes` maps "forward", "backward", "tangent" and "curvature" to a
        choice, whose `backend` is a name, or None if the pass would raise, and whose `declined`
        maps every other back end to its reason. The report's own two are the forward pass's.

    Example:
        >>> from flash_attn_func import use_backend
        >>> q = k = v = torch.randn(2, 16, 4, 8)
        >>> with use_backend("tiled"):
        ...     explanation = explain(q, k, v, causal=True)
        >>> explanation.passes["tangent"].backend
        'tiled'
    """
    problems = passes_of(q, k, v, **options)
    return Explanation({problem.kind: _choose(problem) for problem in problems})


def passes_of(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Problem, ...]:
    """The call's forward, backward, tangent and curvature passes, to be judged but not run."""
    request = (packed_request if "cu_seqlens_q" in options else dense_request)(q, k, v, **options)
    forward = with_dropout_source(request) if request.problem.options.dropout_p else request.problem

    (x,) = forward.inputs
    moving = {n: t for n, t in named(x).items() if n in ("q", "k", "v") or t.requires_grad}
    needs, jet = frozenset(moving), (x, grouped(Inputs, moving))
    results = forward.new_results(lambda x, *shape, **kw: x.new_empty((), **kw).expand(shape))
    out, lse = results["out"], results["lse"]
    cotangent = Outputs(out, lse if request.uses_lse else None)
    later = forward._replace(saved=Saved(out, lse), return_dmask=False)
    return (
        forward,
        later._replace(cotangents=(cotangent,), needs=needs),
        later._replace(inputs=jet),
        later._replace(inputs=jet, cotangents=(cotangent, cotangent), needs=needs),
    )


def _choose(problem: Problem) -> Choice:
    candidates = selection.candidates(problem)
    reasons = {name: selection.why_not(name, problem) for name in registry.NAMES}
    willing = [name for name in candidates if reasons[name] is None]
    if problem.layout.block_table is not None:
        willing.sort(key=lambda name: not selection.reads_pages_in_place(name, problem))
    chosen = willing[0] if willing else None

    def passed_over(name: str) -> str:
        if name in candidates:
            return f"{chosen} is preferred"
        if problem.options.backend in candidates:
            return f"the call is tied to {problem.options.backend}"
        return f"on {problem.q.device.type} it runs only when forced"

    others = (name for name in reasons if name != chosen)
    return Choice(chosen, {name: reasons[name] or passed_over(name) for name in others})
