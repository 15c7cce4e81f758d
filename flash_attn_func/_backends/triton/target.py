"""Whether Triton can run on a device, and as what."""

from __future__ import annotations

import importlib
from functools import cache
from typing import NamedTuple

import torch

_OLDEST_TRITON = (3, 3)  # the first that passes tuples and functions to a kernel
_OLDEST_CAPABILITY = 80
_AMD_ARCHITECTURES = "gfx942", "gfx950"


class Target(NamedTuple):
    architecture: str  # as "sm90" or "gfx942"
    processors: int  # how many programs run at once, at one for each SM or compute unit


INTERPRETER = Target("interpreter", processors=2)


@cache
def triton_version() -> tuple[int, ...]:
    return tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2]))


def _why_too_old(oldest: tuple[int, ...], purpose: str = "") -> str | None:
    if triton_version() >= oldest:
        return None
    needed, found = (".".join(map(str, version)) for version in (oldest, triton_version()))
    return f"it needs Triton {needed} or later{purpose}, got {found}"


@cache
def why_no_triton() -> str | None:
    try:
        triton_version()
    except Exception as error:  # a broken install raises more than ImportError
        return f"triton cannot be imported ({error})"
    return _why_too_old(_OLDEST_TRITON)


@cache
def is_too_old() -> bool:
    """As the Triton that comes with torch 2.6 is."""
    try:
        return triton_version() < _OLDEST_TRITON
    except Exception:
        return False


@cache
def interpreting() -> bool:
    """Triton reads TRITON_INTERPRET as it defines its own functions, so ask one of those."""
    return type(importlib.import_module("triton.language").zeros).__name__ == "InterpretedFunction"


@cache
def of(device: torch.device) -> Target | None:
    """None if this is neither a GPU nor open to the interpreter."""
    if interpreting():
        return INTERPRETER if device.type in ("cpu", "cuda") else None
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(device)
    # ROCm appends features, as in "gfx942:sramecc+:xnack-".
    name = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    return Target(name, gpu.multi_processor_count)


def is_amd(device: torch.device) -> bool:
    found = of(device)
    return found is not None and found.architecture.startswith("gfx")


def why_not_for(architecture: str) -> str | None:
    if architecture.startswith("gfx"):
        if architecture not in _AMD_ARCHITECTURES:
            return f"on ROCm it needs {' or '.join(_AMD_ARCHITECTURES)}, got {architecture}"
        return _why_too_old((3, 4), " on ROCm")
    if architecture.startswith("sm") and int(architecture[2:]) < _OLDEST_CAPABILITY:
        return f"it needs sm{_OLDEST_CAPABILITY} or later, got {architecture}"
    return None


def why_not_on(device: torch.device) -> str | None:
    if reason := why_no_triton():
        return reason
    if found := of(device):
        return why_not_for(found.architecture)
    return f"it needs an NVIDIA or AMD GPU, or TRITON_INTERPRET=1 on the CPU, got {device}"


def dot_precision(architecture: str, dtype: torch.dtype, may_round: bool = True) -> str:
    """Half types have only one. AMD's cores and the interpreter multiply float32 as it is."""
    if dtype is not torch.float32 or architecture.startswith("gfx"):
        return "ieee"
    precision = fp32_precision() if may_round else "tf32x3"
    return (
        "ieee" if (architecture, precision) == (INTERPRETER.architecture, "tf32x3") else precision
    )


def fp32_precision() -> str:
    """Without leave to use TF32, three TF32 products stand in for one of fp32, as in torch's own
    memory-efficient kernel."""
    matmul = torch.backends.cuda.matmul
    # Reading allow_tf32 raises once the newer setting has been used.
    setting = getattr(matmul, "fp32_precision", None)
    allowed = matmul.allow_tf32 if setting is None else setting == "tf32"
    return "tf32" if allowed else "tf32x3"
