"""On a newer torch, proves that a mode meets the layers which could otherwise mislead.

Most reach it as private functions, whose names and arguments may have changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm
from torch.overrides import TorchFunctionMode

from .._torch_internals.lookup import disproof, sample
from .call import Call, operands_among
from .routing import layer_for
from .spellings import ENTRIES_OF, REWRITTEN


class _WritingOut(TorchFunctionMode):
    """Keeps the formula's result for each layer that it meets, and returns torch's."""

    def __init__(self) -> None:
        self.results: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in REWRITTEN:
            with self:
                return REWRITTEN[func](*args, **kwargs)
        arguments = dict([*enumerate(args), *kwargs.items()])
        if (layer := layer_for(ENTRIES_OF.get(func, []), arguments)) is not None:
            operands = operands_among(layer, arguments).values()
            self.results += Call(layer, func, arguments).written_out([torch.float64], *operands)
        return func(*args, **kwargs)


def _is_met(layer: Callable[[], Tensor]) -> bool:
    with _WritingOut() as mode:
        expected = layer()
    return len(mode.results) == 1 and torch.allclose(mode.results[0], expected)


def _are_met() -> bool:
    x, weight, bias = sample(3, 3), sample(3).cos(), sample(3).exp()
    normed: Any = nn.Module()
    normed.weight = nn.Parameter(x)
    weight_norm(normed)
    layers: list[Callable[[], Tensor]] = [
        lambda: F.layer_norm(x, (3,), weight, bias, eps=0.1),
        lambda: F.batch_norm(x, None, None, weight, bias, training=True, eps=0.1),
        lambda: F.instance_norm(x[None], weight=weight, bias=bias, eps=0.1),
        lambda: normed.weight,
        lambda: torch.linalg.det(x),
        lambda: F.pdist(x),
        lambda: F.hardsigmoid(x),
        lambda: x.logcumsumexp(1),
    ]
    return all(map(_is_met, layers))


UNREACHED = disproof("the private functions behind torch's layers", "exact_derivatives", _are_met)
