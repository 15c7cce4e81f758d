"""Launches a kernel, and remembers its binary or why it has none."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from ..protocol import Declined
from . import target
from .operands import Arguments

_MOST_PROGRAMS = 2**31 - 1
_CONSTANTS = frozenset({type(None), bool, int, str})  # `isinstance` of Tensor is slow for these
_DRIVER_ERRORS = "[CUDA]", "[HIP]"  # such as a full memory, which may pass
# Given its binary, a launch spares Triton's inspection of each of up to 100 arguments.
_binaries: dict[Hashable, Any] = {}
# Triton does not remember a failed compilation, and each one takes seconds.
_failures: dict[Hashable, str] = {}

_Getter = Callable[[Arguments], tuple[Any, ...]]


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    enable_fp_fusion: bool = True  # a product may go unrounded into a sum


class _Parameters(NamedTuple):
    """Each takes some of a kernel's arguments, in its order."""

    every: _Getter
    specialised: _Getter  # those that `entry.kernel` lets decide the binary
    passed: _Getter  # those that a binary takes


@cache
def _parameters(function: Callable[..., None]) -> _Parameters:
    types = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
    specialised = [name for name in types if not types[name].startswith("tl.int")]
    takes_constants = target.triton_version() >= (3, 3)
    passed = [name for name in types if takes_constants or types[name] != "tl.constexpr"]
    return _Parameters(itemgetter(*types), itemgetter(*specialised), itemgetter(*passed))


def run(
    kernel: Any, programs: int, arguments: Arguments, device: torch.device, options: Options
) -> None:
    """Raises Declined if the kernel cannot be built for this device or does not fit it."""
    if programs > _MOST_PROGRAMS:
        raise Declined(f"it would need {programs} programs in one launch")
    parameters = _parameters(kernel.fn)
    # Of a tensor only the dtype counts, since operands.py aligns those whose address matters.
    kinds = [
        value if type(value) in _CONSTANTS else float if type(value) is float else value.dtype
        for value in parameters.specialised(arguments)
    ]
    variant = kernel.fn, device, options, *kinds
    if binary := _binaries.get(variant):
        binary[programs, 1, 1](*parameters.passed(arguments))
        return
    if variant in _failures:
        raise Declined(_failures[variant])
    try:
        binary = kernel[programs,](*parameters.every(arguments), **options._asdict())
    except Exception as error:  # no resources, C compiler, libcuda or cache folder: each its own
        if any(mark in str(error) for mark in _DRIVER_ERRORS):
            raise
        reason = f"its {kernel.__name__} kernel failed with {type(error).__name__}: {error}"
        _failures[variant] = reason
        raise Declined(reason) from error
    if target.is_nvidia(device):  # for AMD, Triton also specialises on each tensor's size
        _binaries[variant] = binary
