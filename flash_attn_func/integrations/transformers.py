"""`attn_implementation="func_attention"` for Hugging Face transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._interface.tensors import as_integers
from ._transformers.compact_mask import encode

__all__ = ["packed_attention_mask", "register"]

# transformers gives names that contain "flash" or "sdpa" a meaning of its own.
_NAME = "func_attention"


def register() -> None:
    """Make `attn_implementation="func_attention"` available. Calling it again does no harm."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from ._transformers.attention import attention_forward
    from ._transformers.mask import build_mask

    AttentionInterface.register(_NAME, attention_forward)
    AttentionMaskInterface.register(_NAME, build_mask)


def packed_attention_mask(position_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """The `attention_mask` that keeps apart the sequences packed into each batch row.

    It is linear in length, works under vmap, and suits only "func_attention". Each layer adds its
    own causality and sliding window. Pass the model the same `position_ids` too.

    Args:
        position_ids: Integers (batch, length) or (length,). A sequence begins wherever a position
            is not one more than the last.
        attention_mask: Of the same shape, with 0 or False for padding.
    """
    device: Any = getattr(position_ids, "device", "cpu")
    positions = as_integers("position_ids", position_ids, device)
    if positions.dim() not in (1, 2):
        raise ValueError(
            f"position_ids must have shape (batch, length), got {tuple(positions.shape)}"
        )
    positions = torch.atleast_2d(positions)
    q_ids = kv_ids = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
    if attention_mask is not None:
        real = torch.atleast_2d(torch.as_tensor(attention_mask, device=device))
        rows_fit = positions.shape[0] == 1 or positions.shape[0] == real.shape[0]
        if real.shape[1:] != positions.shape[1:] or not rows_fit:
            raise ValueError(
                f"attention_mask must have the shape of position_ids, {tuple(positions.shape)}, "
                f"got {tuple(real.shape)}"
            )
        kv_ids = torch.where(real != 0, kv_ids, -1)
    batch, length = kv_ids.shape
    return encode((batch, length, length), device, None, (q_ids, kv_ids))
