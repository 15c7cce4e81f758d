"""The numbers and operations of a program, in forms that both exporters translate rightly."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._mods.program import OPERATIONS, Kind
from ..._torch_internals.tracers import is_jit_tracing


def as_tensor(value: float | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Of shape (1,), since the TorchScript exporter takes a 0-d tensor's dtype for negotiable."""
    if isinstance(value, Tensor):
        return value.to(device, dtype).reshape(1)
    if dtype is torch.float64 and not is_jit_tracing():  # export would round a fill value
        return torch.tensor([value], dtype=dtype, device=device)
    # torch.full refuses a number that its dtype rounds to infinity, and jit.trace refuses a bool.
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    number = int(value) if isinstance(value, bool) else value
    return torch.full((1,), number, dtype=wide, device=device).to(dtype)


def meaning(op: str, kind: Kind) -> Callable[..., Tensor]:
    if kind == "int" and op in ("and", "or", "xor") and is_jit_tracing():
        raise NotImplementedError(
            f"score_mod or mask_mod takes a bitwise {op} of integers, which torch.onnx.export "
            "translates only with dynamo=True"
        )
    respelled = _ON_BOOLS if kind == "bool" else _RESPELLED
    return respelled.get(op, OPERATIONS[op].meaning)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """One exporter rounds a quotient towards zero, so this divides a multiple."""
    multiple = a - OPERATIONS["remainder"].meaning(a, b)
    return OPERATIONS["floor_divide"].meaning(multiple, b)


def _power_of_two(count: Tensor) -> Tensor:
    """For counts from 0 to 63, in integers. ONNX shifts only unsigned ones."""
    power = as_tensor(1, torch.int64, count.device)
    for bit in range(6):
        is_set = torch.remainder(count, 2 ** (bit + 1)) >= 2**bit
        power = torch.where(is_set, power * 2 ** (2**bit), power)
    return power


def _shift_left(a: Tensor, count: Tensor) -> Tensor:
    return a * _power_of_two(count) * ((count >= 0) & (count < 64)).long()


def _shift_right(a: Tensor, count: Tensor) -> Tensor:
    return torch.where(
        (count >= 0) & (count < 63), _floor_divide(a, _power_of_two(count)), -(a < 0).long()
    )


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """onnxruntime takes it in floating point."""
    power, square = torch.ones_like(base), base
    for bit in range(63):
        is_set = torch.remainder(_floor_divide(exponent, torch.full_like(exponent, 2**bit)), 2) > 0
        power, square = torch.where(is_set, power * square, power), square * square
    return power * ((exponent >= 0) | (base.abs() == 1)).long()


def _expm1(x: Tensor) -> Tensor:
    """By an identity that, unlike exp(x) - 1, keeps the digits of a small x."""
    return (x / 2).tanh() * (x.exp() + 1)


def _log1p(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = 1 + x
    corrected = torch.where(x.abs() < 1, rounded.log() * x / (rounded - 1), rounded.log())
    return torch.where(rounded == 1, x, corrected)


# The operations whose `meaning` an exporter lacks or gets wrong, or onnxruntime cannot run.
_RESPELLED: dict[str, Callable[..., Tensor]] = {
    "exp2": lambda x: torch.pow(as_tensor(2.0, x.dtype, x.device), x),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: x.log() / as_tensor(math.log(2), x.dtype, x.device),
    "log10": lambda x: x.log() / as_tensor(math.log(10), x.dtype, x.device),
    "times": lambda a, b: torch.where((a == 0) | (b == 0), 0.0, a * b),
    "floor_divide": _floor_divide,
    "integer_power": _integer_power,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "not": lambda x: -x - 1,
}
_ON_BOOLS: dict[str, Callable[..., Tensor]] = {
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "not": torch.logical_not,
    "where": lambda condition, a, b: (condition & a) | (~condition & b),
}
