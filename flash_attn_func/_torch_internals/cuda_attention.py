"""torch's private CUDA attention operators.

tests/backends/vendor pins their schemas, and the probe proves each before its first use.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.attention

from .lookup import private

_FLASH, _EFFICIENT = "torch's FlashAttention kernel", "torch's memory-efficient kernel"
flash_forward = private("torch.ops.aten._flash_attention_forward.default", _FLASH)
flash_backward = private("torch.ops.aten._flash_attention_backward.default", _FLASH)
efficient_forward = private("torch.ops.aten._efficient_attention_forward.default", _EFFICIENT)
efficient_backward = private("torch.ops.aten._efficient_attention_backward.default", _EFFICIENT)

_CUDNN, _ORDER = "torch's cuDNN attention", "preferring cuDNN where torch's SDPA does"
cudnn_forward = private("torch.ops.aten._scaled_dot_product_cudnn_attention.default", _CUDNN)
cudnn_backward = private(
    "torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default", _CUDNN
)
sdpa_order = private("torch._C._get_sdp_priority_order", _ORDER)
sdpa_choice = private("torch._fused_sdp_choice", _ORDER)

_REPLACED = "a vendor kernel's dropout while FA3 or FA4 is active"
_Key = private("torch._C.DispatchKey", _REPLACED)
_KeySet = private("torch._C.DispatchKeySet", _REPLACED)

# torch 2.6 has an older FlashAttention. It keeps the dropout seed and offset on the host, and its
# packed lse is (sequences, heads, max_seqlen_q) rather than (heads, tokens).
OLD_FLASH = torch.__version__ < "2.7"
FLASH_HAS_PAGES = "block_table" in str(getattr(flash_forward, "_schema", ""))
OLD_CUDNN = torch.__version__ < "2.9"  # its lse lacks the last axis, of size 1

# The name of the implementation that has replaced both flash operators, such as "FA3", or None.
flash_replacement: Callable[[], str | None] = getattr(
    torch.nn.attention, "current_flash_attention_impl", lambda: None
)


def current_kernel(operator: Any, device_type: str) -> Callable[..., Any]:
    """What the operator runs now, callable even after a replacement has been activated."""
    # A torch without get_kernel has no replacements. Otherwise a replacement's dropout raises.
    if not (hasattr(torch.library, "get_kernel") and _Key and _KeySet):
        return operator
    key = getattr(_Key, device_type.upper())
    return partial(torch.library.get_kernel(operator, key).call_boxed, _KeySet(key))
