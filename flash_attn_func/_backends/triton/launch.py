"""Launches a kernel, and remembers its binary or why it has none."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from ..protocol import Declined
from . import target
from .arguments import Arguments
from .variants import Options, Parameters, compiled, for_interpreter

_MOST_PROGRAMS = 2**31 - 1
_DRIVER_ERRORS = "[CUDA]", "[HIP]"  # such as a full memory, which may pass
_binaries: dict[Hashable, Any] = {}
# Triton does not remember a failed compilation, and each one takes seconds.
_failures: dict[Hashable, str] = {}

parameters_of = cache(Parameters)


def run(
    kernel: Any, programs: int, arguments: Arguments, device: torch.device, options: Options
) -> None:
    """Raises Declined if the kernel cannot be built for this device or does not fit it."""
    if programs > _MOST_PROGRAMS:
        raise Declined(f"it would need {programs} programs in one launch")
    parameters, given = parameters_of(kernel.fn), SimpleNamespace(**arguments)
    values = parameters.in_order(given)
    if target.interpreting():
        kernel[programs,](*for_interpreter(kernel, values))
        return
    for_amd = target.is_amd(device)
    variant = parameters, device, options, parameters.variant(given, for_amd)
    if binary := _binaries.get(variant):
        binary[programs, 1, 1](*values)
        return
    if variant in _failures:
        raise Declined(_failures[variant])
    try:
        binary = compiled(kernel, values, options, for_amd)
        binary[programs, 1, 1](*values)
    except Exception as error:  # no resources, C compiler, libcuda or cache folder: each its own
        if any(mark in str(error) for mark in _DRIVER_ERRORS):
            raise
        reason = f"its {kernel.__name__} kernel failed with {type(error).__name__}: {error}"
        _failures[variant] = reason
        raise Declined(reason) from error
    _binaries[variant] = binary
