"""Whether Triton can run on a device, and as what."""

from __future__ import annotations

import importlib
from functools import cache

import torch

INTERPRETER = 0  # in place of a compute capability
_OLDEST_TRITON = (3, 2)
_OLDEST_CAPABILITY = 80


@cache
def why_no_triton() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:  # a broken install raises more than ImportError
        return f"triton cannot be imported ({error})"
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        return f"it needs Triton {'.'.join(map(str, _OLDEST_TRITON))} or later, got {version}"
    return None


@cache
def interpreting() -> bool:
    """Triton reads TRITON_INTERPRET as it defines its own functions, so ask one of those."""
    return type(importlib.import_module("triton.language").zeros).__name__ == "InterpretedFunction"


def capability(device: torch.device) -> int | None:
    """As 80 for sm80. None if this is not an NVIDIA GPU."""
    if interpreting():
        return INTERPRETER
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def why_not_on(device: torch.device) -> str | None:
    if reason := why_no_triton():
        return reason
    found = capability(device)
    if found is None or (found == INTERPRETER and device.type not in ("cpu", "cuda")):
        return f"it needs an NVIDIA GPU, or TRITON_INTERPRET=1 on the CPU, got {device}"
    if INTERPRETER < found < _OLDEST_CAPABILITY:
        return f"it needs sm{_OLDEST_CAPABILITY} or later, got sm{found}"
    return None


def fp32_precision() -> str:
    """Without leave to use TF32, three TF32 products stand in for one of fp32, as in torch's own
    memory-efficient kernel."""
    matmul = torch.backends.cuda.matmul
    # Reading allow_tf32 raises once the newer setting has been used.
    setting = getattr(matmul, "fp32_precision", None)
    allowed = matmul.allow_tf32 if setting is None else setting == "tf32"
    return "tf32" if allowed else "tf32x3"
