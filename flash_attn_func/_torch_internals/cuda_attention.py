"""torch's private CUDA attention operators. tests/backends/vendor pins their schemas."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.attention

flash_forward: Any = torch.ops.aten._flash_attention_forward.default
flash_backward: Any = torch.ops.aten._flash_attention_backward.default
efficient_forward: Any = torch.ops.aten._efficient_attention_forward.default
efficient_backward: Any = torch.ops.aten._efficient_attention_backward.default

# torch 2.6 has an older FlashAttention. It keeps the dropout seed and offset on the host, and its
# packed lse is (sequences, heads, max_seqlen_q) rather than (heads, tokens).
OLD_FLASH = any(argument.name == "philox_seed" for argument in flash_backward._schema.arguments)

# The name of the implementation that has replaced both flash operators, such as "FA3", or None.
flash_replacement: Callable[[], str | None] = getattr(
    torch.nn.attention, "current_flash_attention_impl", lambda: None
)


def current_kernel(operator: Any, device_type: str) -> Callable[..., Any]:
    """What the operator runs now, callable even after a replacement has been activated."""
    if not hasattr(torch.library, "get_kernel"):  # such a torch has no replacements either
        return operator
    key = getattr(torch._C.DispatchKey, device_type.upper())
    return partial(torch.library.get_kernel(operator, key).call_boxed, torch._C.DispatchKeySet(key))
