"""`explain`: which back end would run each pass of a call, and why the others would not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._backends import selection
from .._interface.arguments import dense_request, packed_request
from .._interface.dropout import with_dropout_source
from .._problem import Inputs, Outputs, Problem, Saved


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
    """
    request = (packed_request if "cu_seqlens_q" in options else dense_request)(q, k, v, **options)
    forward = request.problem
    lse_is_used = request.return_lse or request.sinks is not None
    if forward.options.dropout_p:
        forward = with_dropout_source(forward, lse_is_used=lse_is_used, draw_seeds=False)

    (x,) = forward.inputs
    needs = (True, True, True, *(t is not None and t.requires_grad for t in (x.mask, x.slopes)))
    jet = x, Inputs(*(t if need else None for t, need in zip(x, needs, strict=True)))
    out, lse = forward.new_results(lambda shape, **kw: q.new_empty((), **kw).expand(shape))
    cotangent = Outputs(out, lse if lse_is_used else None)
    later = forward._replace(saved=Saved(out, lse), return_dmask=False)
    problems = (
        forward,
        later._replace(cotangents=(cotangent,), needs=needs),
        later._replace(inputs=jet),
        later._replace(inputs=jet, cotangents=(cotangent, cotangent), needs=needs),
    )
    return Explanation({problem.kind: _choose(problem) for problem in problems})


def _choose(problem: Problem) -> Choice:
    candidates = selection.candidates(problem)
    reasons = {name: selection.why_not(name, problem) for name in selection.NAMES}
    chosen = next((name for name in candidates if reasons[name] is None), None)

    def passed_over(name: str) -> str:
        if name in candidates:
            return f"{chosen} is preferred"
        if problem.options.backend in candidates:
            return f"the call is tied to {problem.options.backend}"
        return f"on {problem.q.device.type} it runs only when forced"

    others = (name for name in reasons if name != chosen)
    return Choice(chosen, {name: reasons[name] or passed_over(name) for name in others})
