"""torch's private CPU attention operators."""

from __future__ import annotations

import torch

from .lookup import private

_FEATURE = "torch's fused CPU kernel"
cpu_flash_forward = private("torch._scaled_dot_product_flash_attention_for_cpu", _FEATURE)
cpu_flash_backward = private(
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default", _FEATURE
)
# Older kernels read out of bounds with fewer kv heads. This is the first release we checked.
CPU_FLASH_HAS_GQA = torch.__version__ >= "2.13"

_HAS_MATRIX_INSTRUCTIONS = {
    dtype: private(f"torch.cpu.{probe}", f"computing in {dtype} on the CPU", lambda: False)
    for dtype, probe in (
        (torch.bfloat16, "_is_avx512_bf16_supported"),
        (torch.float16, "_is_amx_fp16_supported"),
    )
}


def cpu_multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether this processor has matrix instructions for a half type."""
    return bool(_HAS_MATRIX_INSTRUCTIONS[dtype]())
