"""How far a back end's result for one pass lies from the reference's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, func

import flash_attn_func as package

from .._api.explain import Explanation, explain
from .._backends import registry, selection
from .._backends.probe.dropout import read_dropout_mask
from .._backends.tolerances import TOLERANCES, Tolerance, errors_of, size_of
from .calls import Call

Function = Callable[..., tuple[Tensor, ...]]
Values = tuple[Tensor, ...]
_CPU = torch.device("cpu")


def _directions(like: Sequence[Tensor], seed: int) -> Values:
    """Multiples of 1/8, so the same in every dtype."""
    generator = torch.Generator().manual_seed(seed)
    return tuple((8 * torch.randn(x.shape, generator=generator)).round().to(x) / 8 for x in like)


def _forward(function: Function, values: Values) -> Values:
    return function(*values)


def _backward(function: Function, values: Values) -> Values:
    leaves = [x.detach().requires_grad_() for x in values]
    outputs = function(*leaves)
    return torch.autograd.grad(outputs, leaves, _directions(outputs, 1))


def _moving(function: Function, values: Values) -> tuple[Values, Values]:
    results, tangents, *_ = func.jvp(function, values, _directions(values, 2))
    return results, tangents


def _tangent(function: Function, values: Values) -> Values:
    """With the outputs, which a fused kernel computes too."""
    outputs, tangents = _moving(function, values)
    return *tangents, *outputs


def _gradients(function: Function, *values: Tensor) -> Values:
    # The outputs serve as their own cotangents, so that those move too.
    outputs, pullback = func.vjp(function, *values)[:2]
    return tuple(pullback(outputs))


def _curvature(function: Function, values: Values) -> Values:
    return _tangent(partial(_gradients, function), values)


def _higher(function: Function, values: Values) -> Values:
    def curvature(*values: Tensor) -> Values:
        return _moving(partial(_gradients, function), values)[1]

    return _moving(curvature, values)[1]


DERIVATIVES = {
    "forward": _forward,
    "backward": _backward,
    "tangent": _tangent,
    "curvature": _curvature,
}
PASSES = DERIVATIVES | {"higher": _higher}


def explained(call: Call, backend: str | None) -> Explanation:
    leaves = [x.detach().requires_grad_() for x in call.variables.values()]
    with package.use_backend(backend):
        return explain(**call.arguments_at(leaves))


def why_not_served(call: Call, backend: str, kind: str) -> str | None:
    """Why this back end, if forced, would not run both the forward pass and this one."""
    if kind not in selection.load(backend).passes:
        return f"it has no {kind} kernel"
    passes = explained(call, backend).passes
    choices = (passes[name] for name in ("forward", kind) if name in passes)
    return next((c.declined[backend] for c in choices if c.backend != backend), None)


class Expected(NamedTuple):
    exact: Values
    allowed: list[float]  # the largest error in each

    def error_ratio(self, results: Sequence[Tensor]) -> float:
        """The worst error as a share of what is allowed: above 1 is a mismatch."""
        return max(
            float(errors_of(x, truth).max()) / limit
            for x, truth, limit in zip(results, self.exact, self.allowed, strict=True)
        )


def expected_of(
    plain: Callable[[Values], Values],
    values: Values,
    tolerance: Tolerance,
    rounds_alike: bool = True,
) -> Expected:
    """`plain` is in plain torch. Its own error sets the bound, if it has the kernel's precision."""
    exact = tuple(x.detach() for x in plain(tuple(x.double() for x in values)))
    errors: Sequence[float | None] = [None] * len(exact)
    if rounds_alike:
        rounded = exact if values[0].dtype is torch.float64 else plain(values)
        errors = [float(errors_of(*pair).max()) for pair in zip(rounded, exact, strict=True)]
    sizes = [size_of(x, at_least=1.0) for x in exact]
    return Expected(exact, list(map(tolerance.allowed, sizes, errors)))


@dataclass(frozen=True)
class Yardstick:
    """The reference's results for one pass, computed once for all the back ends that it measures.
    By default it runs on the CPU, so a fault of the device cannot hide in both."""

    call: Call
    kind: str
    device: torch.device = _CPU

    def error_ratio(self, backend: str | None) -> float:
        call = self.call
        with package.use_backend(backend):
            results = PASSES[self.kind](call.function(package), tuple(call.variables.values()))
        if "dropout_p" in call.options:
            return self._expected(self._dropout_mask(backend)).error_ratio(results)
        return self._without_dropout.error_ratio(results)

    def _dropout_mask(self, backend: str | None) -> Tensor:
        q, k, v = self.call.variables.values()
        if self.kind not in ("forward", "backward"):  # forward mode always uses our own mask
            backend = registry.preferred(q)[-1]  # which the last resort draws
        attend = self.call.function(package)
        with package.use_backend(backend):
            return read_dropout_mask(v, lambda v: attend(q * 0, k, v)[0]).to(self.device)

    @cached_property
    def _without_dropout(self) -> Expected:
        return self._expected(None)

    def _expected(self, dropout_mask: Tensor | None) -> Expected:
        call = self.call.to(self.device)
        reference = call.function(package.reference, dropout_mask=dropout_mask)
        is_elsewhere = call.variables["q"].device != self.call.variables["q"].device
        return expected_of(
            partial(PASSES[self.kind], reference),
            tuple(call.variables.values()),
            TOLERANCES["tf32" if call.allows_tf32 else call.dtype],
            rounds_alike=not (call.allows_tf32 and is_elsewhere),  # a CPU has no TF32
        )
