"""torch's private CPU attention operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .lookup import private, proven, sample

_SCALE = 0.7


def _example() -> tuple[Tensor, ...]:
    """q, k and v, with fewer queries than keys and grouped heads; then causal out, lse and P."""
    q, k, v = sample(1, 4, 2, 4), sample(1, 2, 3, 4).cos(), sample(1, 2, 3, 4).exp()
    scores = _SCALE * q @ k.repeat_interleave(2, 1).mT
    scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    weights = scores.softmax(-1)
    return q, k, v, weights @ v.repeat_interleave(2, 1), scores.logsumexp(-1), weights


def _attends(forward: Callable[..., Any]) -> bool:
    q, k, v, out, lse, _ = _example()
    return all(map(torch.allclose, forward(q, k, v, 0.0, True, scale=_SCALE), (out, lse)))


def _pulls_back(backward: Callable[..., Any]) -> bool:
    q, k, v, out, lse, weights = _example()
    dout = q.cos()
    dweights = dout @ v.repeat_interleave(2, 1).mT
    dscores = _SCALE * weights * (dweights - (dout * out).sum(-1, keepdim=True))
    dk, dv = (x.unflatten(1, (2, 2)).sum(2) for x in (dscores.mT @ q, weights.mT @ dout))
    found = backward(dout, q, k, v, out, lse, 0.0, True, scale=_SCALE)
    return all(map(torch.allclose, found, (dscores @ k.repeat_interleave(2, 1), dk, dv)))


_FEATURE = "torch's fused CPU kernel"
cpu_flash_forward = proven("torch._scaled_dot_product_flash_attention_for_cpu", _FEATURE, _attends)
cpu_flash_backward = proven(
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default",
    _FEATURE,
    _pulls_back,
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
