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
    """Make `attn_implementation="func_attention"` available. Calling it again does no harm.

    - The model gets `exact_derivatives` too, whenever it or one of its blocks is called. For this,
      the call of each of their classes is wrapped, and does nothing more for other models.
    - Causal, bidirectional, sliding, chunked, padded and packed masks are linear in length. An
      overlay, such as the image blocks of a multimodal model, gets eager attention's dense mask.
      Your own 4-D bool or float mask is used as given.
    - An `attention_mask` of all ones counts as padding; omit it to leave the choice of kernel free.
    - The texts of a flattened batch stay apart, with or without a cache. A text begins at each of
      `cu_seq_lens_q`. Without those, a row is flattened if your `position_ids` consist wholly of
      runs that begin at the same position and rise by one, and are not constant. They are read once
      in a call, or on the device when traced or mapped. For this, `forward` and
      `find_packed_sequence_indices` are wrapped. A model's convolutions and recurrences are its
      own, and need `seq_idx`.
    - We do not cut cross-attention by positions, an encoder's batch of several rows, a step that
      continues a cache, or a call with an `attention_mask`, unless that is a causal model's single
      row of ones.
    - To switch a model that exists, call its `set_attn_implementation`.
    - A layer that is not causal follows the offsets only if they end with its tokens, or with those
      that `attention_mask` keeps, since image encoders are handed the text's offsets.
    - `output_attentions=True` returns the weights and makes the output from them, in quadratic
      memory. T5 builds its position bias at full size.
    - `generate_batch` and the rest of continuous batching run on our varlen path, for the models
      that transformers can batch with flash attention. For this, its manager's choice of attention
      is wrapped.
    - Per-token sinks, a block table, or sparse key indices without a mask raise
      NotImplementedError.
    - A model whose first uncompiled forward pass never calls us warns, as DeBERTa-v2 does, which
      has attention code of its own. One that takes its layers from a closed list, such as SAM,
      raises ValueError when it is built. For this, three methods of `PreTrainedModel` are wrapped;
      they do nothing more for other implementations.

    Example:
        >>> from transformers import AutoModel, LlamaConfig
        >>> register()
        >>> config = LlamaConfig(
        ...     vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        ...     num_attention_heads=2,
        ... )
        >>> model = AutoModel.from_config(config, attn_implementation="func_attention")
        >>> model(torch.tensor([[3, 1, 4]])).last_hidden_state.shape
        torch.Size([1, 3, 16])
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from ._transformers.attention import attention_forward
    from ._transformers.mask import build_mask
    from ._transformers.models import watch_models
    from ._transformers.own_attention import noting_callers

    AttentionInterface.register(_NAME, noting_callers(attention_forward))
    AttentionMaskInterface.register(_NAME, build_mask)
    watch_models(_NAME)


def packed_attention_mask(position_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """The `attention_mask` that keeps apart the sequences packed into each batch row.

    It is linear in length, works under vmap, and suits only "func_attention". Each layer adds its
    own causality and sliding window. Pass the model the same `position_ids` too. The model raises
    NotImplementedError for chunked attention, and for a sliding window that it does not pass to its
    attention function.

    Args:
        position_ids: Integers (batch, length) or (length,). A sequence begins wherever a position
            is not one more than the last.
        attention_mask: Of the same shape, with 0 or False for padding.

    Returns:
        An int32 tensor of four axes, which transformers passes on untouched.

    Example:
        >>> position_ids = torch.tensor([[0, 1, 2, 0, 1]])  # texts of 3 and 2 tokens
        >>> inputs = {
        ...     "input_ids": torch.tensor([[3, 1, 4, 1, 5]]),
        ...     "position_ids": position_ids,
        ...     "attention_mask": packed_attention_mask(position_ids),
        ... }  # for model(**inputs)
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
