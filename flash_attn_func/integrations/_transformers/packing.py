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
    real = _real_tokens(options) if same_length else None
    q_texts, fits_queries = _texts(cu_q, query, real)
    kv_texts, fits_keys = _texts(cu_k, key, real)

    if not causal:  # models hand the offsets to every layer, such as those of an image encoder
        describes_layer = fits_queries & fits_keys
        q_texts, kv_texts = q_texts * describes_layer, kv_texts * describes_layer

    count = cu_q.shape[0] + cu_k.shape[0]  # above the number of any text
    texts = {"q_segment_ids": q_texts, "kv_segment_ids": kv_texts}
    # A negative id, which is padding, stays negative.
    return {
        name: options[name].long() * count + ids if name in options else ids
        for name, ids in texts.items()
    }


def _real_tokens(options: dict[str, Any]) -> Tensor | None:
    """(batch or 1, length): False for padding. None if the mask does not single that out."""
    if "kv_segment_ids" in options:
        return options["kv_segment_ids"] >= 0
    mask = options.get("attn_mask")
    if mask is None or mask.dim() != 4 or mask.shape[1:3] != (1, 1):
        return None
    return mask[:, 0, 0] if mask.dtype is torch.bool else mask[:, 0, 0] == 0


def _texts(offsets: Tensor, states: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The text of each token, and whether the offsets end with the tokens or with the real ones."""
    batch, _, length, _ = states.shape
    tokens = torch.arange(batch * length, device=states.device)
    fits = offsets[-1] == batch * length
    if real is not None:
        counts = real.expand(batch, length).flatten().cumsum(0)
        skips_padding = (offsets[-1] == counts[-1]) & ~fits
        tokens, fits = (
            torch.where(skips_padding, (counts - 1).clamp(min=0), tokens),
            fits | skips_padding,
        )
    return torch.bucketize(tokens.view(batch, length), offsets, right=True), fits
