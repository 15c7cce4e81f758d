"""Versions, devices, and what each back end serves there."""

from __future__ import annotations

import platform
import warnings
from collections.abc import Sequence
from importlib import metadata

import torch
from torch import Tensor

from .. import __version__
from .._api.explain import explain, passes_of
from .._api.use_backend import use_backend
from .._backends import registry, selection
from .._backends.probe import verdicts
from .text import columns, dtype_name

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def devices() -> list[torch.device]:
    """The GPUs, then the CPU."""
    found = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not torch.cuda.is_available():
        found = [torch.device("mps")] if torch.backends.mps.is_available() else []
    return [*found, torch.device("cpu")]


def supports(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype is not torch.float64 or device.type != "mps"


def info(listed: Sequence[torch.device]) -> str:
    versions = [
        ("flash_attn_func", __version__),
        ("python", f"{platform.python_version()} on {platform.platform()}"),
        ("torch", torch.__version__),
        (
            "cuda",
            torch.version.cuda or (f"ROCm {torch.version.hip}" if torch.version.hip else "none"),
        ),
        ("triton", _installed("triton", "pytorch-triton", "triton-windows")),
        ("flash-attn", _installed("flash-attn")),
        ("transformers", _installed("transformers")),
    ]
    sections = [columns(versions)]
    for device in listed:
        statuses = []
        for name in registry.NAMES:
            status, *notes = _status(name, device)
            statuses += [(f"  {name}", status), *(("", note) for note in notes)]
        sections.append(f"{device}: {_describe(device)}\n{columns(statuses)}")
    return "\n\n".join(sections)


def _installed(*distributions: str) -> str:
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return "not installed"


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name}, sm{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    if device.type == "cpu":
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()}, {vectors}, threads: {torch.get_num_threads()}"
    return "an accelerator"


def reasons_by_dtype(name: str, device: torch.device) -> dict[torch.dtype, str | None]:
    """Why the back end declines a plain call in each dtype, or None if it serves it."""
    inputs = [_plain_input(dtype, device) for dtype in _DTYPES if supports(device, dtype)]
    with use_backend(name):
        return {x.dtype: explain(x, x, x).declined.get(name) for x in inputs}


def _status(name: str, device: torch.device) -> list[str]:
    """What the back end serves, and how its probe went."""
    reasons = reasons_by_dtype(name, device)
    served = [dtype for dtype, reason in reasons.items() if reason is None]
    if not served:
        return [f"unusable: {reasons[torch.float16]}"]
    x = _plain_input(torch.bfloat16 if torch.bfloat16 in served else served[0], device)
    automatic = registry.preferred(x)
    passes, dtypes = ", ".join(selection.load(name).passes), ", ".join(map(dtype_name, served))
    line = f"{passes} in {dtypes}{'' if name in automatic else ', when forced'}"
    is_probed = verdicts.applies_to(device.type) and name != automatic[-1]  # the probe's reference
    return [line, _probe_outcome(name, x)] if is_probed else [line]


def _plain_input(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((1, 8, 1, 64), dtype=dtype, device=device)


def _probe_outcome(name: str, x: Tensor) -> str:
    """Of a training step only: Triton's other passes take long to compile."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flash_attn_func will not use")
        for problem in passes_of(x, x, x)[:2]:
            if reason := selection.why_not_after_probe(name, problem):
                return reason
    return f"it passed the probe of a plain training step in {dtype_name(x.dtype)}"
