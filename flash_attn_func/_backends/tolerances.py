"""How far a kernel's result may lie from an exact one, for the probe, `check` and `gpu-check`."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

_ALLOWANCE = 3  # times the error of plain torch
# At huge scores plain torch may be all wrong, and would excuse anything.
_MOST_ALLOWED = 0.25


class Tolerance(NamedTuple):
    """Shares of a result's size."""

    least_plain_error: float  # one rounding; plain torch may come closer only by luck
    alone: float  # allowed where plain torch has not run in this precision

    def allowed(self, size: float, plain_error: float | None = None) -> float:
        if plain_error is None:
            return self.alone * size
        if plain_error == torch.inf:
            raise ArithmeticError("plain torch's result is not finite, so it bounds nothing")
        error = max(plain_error, self.least_plain_error * size)
        return min(_ALLOWANCE * error, _MOST_ALLOWED * size)


TOLERANCES: dict[torch.dtype | Literal["tf32"], Tolerance] = {
    torch.bfloat16: Tolerance(2**-8, 4e-2),
    torch.float16: Tolerance(2**-11, 1e-2),
    "tf32": Tolerance(2**-11, 1e-2),
    # GPU kernels build a float32 product from three of TF32, and approximate exp.
    torch.float32: Tolerance(1e-5, 2e-4),
    torch.float64: Tolerance(1e-11, 1e-9),
}


def errors_of(actual: Tensor, exact: Tensor) -> Tensor:
    """Infinite where either is not finite."""
    return (actual.detach().to(exact.device) - exact).abs().nan_to_num(torch.inf, torch.inf)


def size_of(exact: Tensor, at_least: float = 0.25) -> float:
    """A result that is zero by cancellation still has rounding errors."""
    return max(at_least, float(exact.nan_to_num(0.0, 0.0, 0.0).abs().max()))
