"""The back ends that exist, and the order in which each kind of device prefers them."""

from __future__ import annotations

from torch import Tensor

from .._problem import device_type

MODULES = {
    "flash_attn_3": ".vendor.flash_attn_3",
    "aten_cudnn": ".vendor.aten_cudnn",
    "flash_attn_2": ".vendor.flash_attn_2",
    "aten_flash": ".vendor.aten_flash",
    "aten_efficient": ".vendor.aten_efficient",
    "native_cpu": ".native_cpu",
    "aten_cpu": ".aten_cpu",
    "triton": ".triton",
    "tiled": ".tiled",
}
NAMES = tuple(MODULES)
HALF_TYPES_ONLY = frozenset({"flash_attn_2", "flash_attn_3", "aten_flash", "aten_cudnn"})
# The way out, wherever a vendor's dropout mask cannot be replayed.
USE_OUR_DROPOUT = "make the attention call under use_backend('triton') or use_backend('tiled')"

# Candidates by device type, best first. Other devices get the tiled engine. aten_cudnn steps
# aside wherever torch's SDPA would not try cuDNN first.
AUTOMATIC: dict[str, tuple[str, ...]] = {
    "cuda": (
        "flash_attn_3",
        "aten_cudnn",
        "flash_attn_2",
        "aten_flash",
        "aten_efficient",
        "triton",
        "tiled",
    ),
    "cpu": ("native_cpu", "aten_cpu", "tiled"),
}


def preferred(q: Tensor) -> tuple[str, ...]:
    """The back ends to try on q's device, best first."""
    return AUTOMATIC.get(device_type(q), ("tiled",))
