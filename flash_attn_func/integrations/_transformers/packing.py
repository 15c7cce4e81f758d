"""Keeps apart the texts that a collator packed, from the offsets that it gives the model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._interface.tensors import as_integers
from ..._problem import UNBOUNDED


def split_at_offsets(
    options: dict[str, Any], kwargs: dict[str, Any], query: Tensor, key: Tensor
) -> dict[str, Tensor]:
    """The segment ids in `options`, cut at offsets that run over the flattened batch."""
    same_length = query.shape[2] == key.shape[2]
    given_q, given_k = kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k")
    window = options["window_size"]
    if not same_length and (window != (UNBOUNDED, UNBOUNDED) or not isinstance(given_k, Tensor)):
        return {}  # a step over a cache
    causal = window[1] == 0
    cu_q = cu_k = as_integers("cu_seq_lens_q", given_q, query.device)
    if isinstance(given_k, Tensor) and not causal:
        cu_k = as_integers("cu_seq_lens_k", given_k, query.device)
    q_texts, q_left_over = _texts(cu_q, query)
    kv_texts, kv_left_over = _texts(cu_k, key)

    if not causal:
        # Models hand the offsets to every layer, such as those of an image encoder. They describe
        # this one if they end with its tokens, or earlier where a mask hides the padding.
        describes_layer = (q_left_over == 0) & (kv_left_over == 0)
        if same_length and ("attn_mask" in options or "kv_segment_ids" in options):
            describes_layer = (q_left_over >= 0) & (kv_left_over == q_left_over)
        q_texts, kv_texts = q_texts * describes_layer, kv_texts * describes_layer

    count = cu_q.shape[0] + cu_k.shape[0]  # above the number of any text
    texts = {"q_segment_ids": q_texts, "kv_segment_ids": kv_texts}
    # A negative id, which is padding, stays negative.
    return {
        name: options[name].long() * count + ids if name in options else ids
        for name, ids in texts.items()
    }


def _texts(offsets: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """The text of each token, and how many tokens lie past the last offset."""
    batch, _, length, _ = states.shape
    tokens = torch.arange(batch * length, device=states.device).view(batch, length)
    return torch.bucketize(tokens, offsets, right=True), batch * length - offsets[-1]
