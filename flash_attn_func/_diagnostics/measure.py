"""How far a back end's result for one pass lies from the reference's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, func

import flash_attn_func as package

from .._api.explain import Explanation, explain
from .._backends.triton.target import fp32_precision
from .calls import Call

Function = Callable[..., tuple[Tensor, ...]]
Values = tuple[Tensor, ...]
_CPU = torch.device("cpu")
_HALF_ALLOWANCE = 3  # times the plain formula's error in the same dtype
_RELATIVE_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}
_TF32_TOLERANCE = 1e-2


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


def _tangent(function: Function, values: Values) -> Values:
    return func.jvp(function, values, _directions(values, 2))[1]


def _curvature(function: Function, values: Values) -> Values:
    def gradients(*values: Tensor) -> Values:
        # The outputs serve as their own cotangents, so that those move too.
        outputs, pullback = func.vjp(function, *values)[:2]
        return pullback(outputs)

    return _tangent(gradients, values)


def _higher(function: Function, values: Values) -> Values:
    return _tangent(lambda *values: _curvature(function, values), values)


DERIVATIVES = {
    "forward": _forward,
    "backward": _backward,
    "tangent": _tangent,
    "curvature": _curvature,
}
PASSES = DERIVATIVES | {"higher": _higher}


def explained(call: Call, backend: str | None) -> Explanation:
    variables = {name: x.detach().requires_grad_() for name, x in call.variables.items()}
    with package.use_backend(backend):
        return explain(**variables, **call.options)


def _kept_weights(call: Call, backend: str | None) -> Tensor:
    """The dropout mask of a dense call, read from outputs for one-hot values."""
    q, k, v = call.variables.values()
    keys, dim = v.shape[1], v.shape[3]
    one_hot = torch.eye(keys, math.ceil(keys / dim) * dim).to(v)
    with package.use_backend(backend):
        blocks = [
            call.function(package)(q * 0, k, block[:, None].expand_as(v).contiguous())[0]
            for block in one_hot.split(dim, 1)
        ]
    return torch.cat(blocks, 3).transpose(1, 2) != 0


def _largest(tensor: Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num(math.inf, math.inf).max())


class Expected(NamedTuple):
    exact: Values
    allowed: list[float]  # the largest error in each

    def error_ratio(self, results: Sequence[Tensor]) -> float:
        """The worst error as a share of what is allowed: above 1 is a mismatch."""
        return max(
            _largest(x.to(truth.device) - truth) / limit
            for x, truth, limit in zip(results, self.exact, self.allowed, strict=True)
        )


@dataclass(frozen=True)
class Yardstick:
    """The reference's results for one pass, computed once for all the back ends that it measures.
    By default it runs on the CPU, so a fault of the device cannot hide in both."""

    call: Call
    kind: str
    device: torch.device = _CPU

    def error_ratio(self, backend: str | None) -> float:
        call, kind = self.call, self.kind
        with package.use_backend(backend):
            results = PASSES[kind](call.function(package), tuple(call.variables.values()))
        if "dropout_p" in call.options:  # forward mode always uses our own mask
            kept = _kept_weights(call, backend if kind in ("forward", "backward") else "tiled")
            return self.expected(kept.to(self.device)).error_ratio(results)
        return self._without_dropout.error_ratio(results)

    @cached_property
    def _without_dropout(self) -> Expected:
        return self.expected(None)

    def expected(self, kept: Tensor | None) -> Expected:
        """`kept` is the dropout mask."""
        call, moved = self.call, self.call.to(self.device)
        values = tuple(moved.variables.values())
        plain = partial(PASSES[self.kind], moved.function(package.reference, dropout_mask=kept))
        exact = plain(tuple(x.double() for x in values))
        sizes = [max(1.0, _largest(x)) for x in exact]
        if call.dtype.itemsize == 2:
            rounding = torch.finfo(call.dtype).eps / 2
            allowed = [
                _HALF_ALLOWANCE * max(_largest(x - truth), rounding * size)
                for x, truth, size in zip(plain(values), exact, sizes, strict=True)
            ]
        elif (
            call.dtype is torch.float32
            and call.variables["q"].is_cuda
            and fp32_precision() == "tf32"
        ):
            allowed = [_TF32_TOLERANCE * size for size in sizes]
        else:
            allowed = [_RELATIVE_TOLERANCE[call.dtype] * size for size in sizes]
        return Expected(exact, allowed)
