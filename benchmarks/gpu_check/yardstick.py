"""The bound on an error: a multiple of plain torch's, on the same device, in the same precision."""

from contextlib import contextmanager
from functools import partial

import torch

from flash_attn_func import reference
from flash_attn_func._diagnostics import measure

_ALLOWANCE = 3
# Of the largest result. At huge scores plain torch may be all wrong, and would excuse anything.
_MOST_ALLOWED = 0.25
_TF32_ROUNDING = 2.0**-11
# GPU kernels build a float32 product from three of TF32, and approximate exp.
_FLOAT32_ROUNDING = 1e-5


@contextmanager
def matmul_precision(allows_tf32):
    torch.set_float32_matmul_precision("high" if allows_tf32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def run_plain(step, values):
    """The rehearsal replaces this, since a CPU has no TF32."""
    return step(values)


def _largest(tensor):
    return float(tensor.detach().abs().nan_to_num(torch.inf, torch.inf).max())


def _rounding(dtype):
    if dtype is not torch.float32:
        return torch.finfo(dtype).eps / 2
    is_exact = torch.get_float32_matmul_precision() == "highest"
    return _FLOAT32_ROUNDING if is_exact else _TF32_ROUNDING


def expected_of(step, values):
    """`step` is in plain torch. Its error counts as at least one rounding of the largest result."""
    exact, rounding = step(tuple(x.double() for x in values)), _rounding(values[0].dtype)
    allowed = [
        _ALLOWANCE * max(_largest(plain - truth), rounding * max(1.0, _largest(truth)))
        for plain, truth in zip(run_plain(step, values), exact, strict=True)
    ]
    if torch.inf in allowed:
        raise ArithmeticError("plain torch's result is not finite, so it bounds nothing")
    caps = [_MOST_ALLOWED * max(1.0, _largest(truth)) for truth in exact]
    return measure.Expected(exact, list(map(min, allowed, caps)))


class Yardstick(measure.Yardstick):
    def expected(self, kept):
        call = self.call.to(self.device)
        step = partial(measure.PASSES[self.kind], call.function(reference, dropout_mask=kept))
        return expected_of(step, tuple(call.variables.values()))
