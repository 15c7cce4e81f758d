"""Keeps apart the texts of a packed batch, from its offsets. It reads no value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._interface.tensors import as_integers
from ..._problem import UNBOUNDED

Options = dict[str, Any]  # for `flash_attn_func`
Texts = tuple[Tensor, Tensor]  # the number of each query's text, and of each key's


def texts_at_offsets(
    options: Options, kwargs: dict[str, Any], query: Tensor, key: Tensor
) -> Texts | None:
    """The offsets run over the flattened batch."""
    cu_q = as_integers("cu_seq_lens_q", kwargs["cu_seq_lens_q"], query.device)
    real = _real_queries(options, query, key)
    q_texts, fits_queries = _texts(cu_q, query, real)
    if _is_causal(options):
        return _with_keys(q_texts, options, key)
    given_k = kwargs.get("cu_seq_lens_k")
    is_unbanded = options["window_size"] == (UNBOUNDED, UNBOUNDED)
    if query.shape[2] != key.shape[2] and not (is_unbanded and isinstance(given_k, Tensor)):
        return None  # a step over a cache
    cu_k = cu_q
    if isinstance(given_k, Tensor):
        cu_k = as_integers("cu_seq_lens_k", given_k, query.device)
    kv_texts, fits_keys = _texts(cu_k, key, real)
    # Models hand the offsets to every layer, such as those of an image encoder.
    describes_layer = fits_queries & fits_keys
    return q_texts * describes_layer, kv_texts * describes_layer


def split(options: Options, texts: Texts, chunk_size: int | None) -> Options:
    """The segment ids in `options`, cut between the texts."""
    if "kv_segment_ids" not in options:
        return {"q_segment_ids": texts[0], "kv_segment_ids": texts[1]}
    count = texts[0].amax() + texts[1].amax() + 1
    return {
        name: split_segments(options[name], own, count, chunk_size)
        for name, own in zip(("q_segment_ids", "kv_segment_ids"), texts, strict=True)
    }


def split_segments(
    ids: Tensor, texts: Tensor, count: Tensor | int, chunk_size: int | None
) -> Tensor:
    """`count` is above the number of any text. A negative id, which is padding, stays negative."""
    ids = ids.long() if chunk_size is None else _chunks(ids.long(), texts, chunk_size)
    return ids * count + texts


def _chunks(ids: Tensor, texts: Tensor, size: int) -> Tensor:
    """The mask counted chunks from the row's first token, which suits only the first text."""
    index = torch.arange(texts.shape[1], device=texts.device)
    first = torch.where(texts.diff(prepend=texts[:, :1]) != 0, index, 0).cummax(1).values
    return torch.where((first == 0) | (ids < 0), ids, (index - first) // size)


def _is_causal(options: Options) -> bool:
    return bool(options["window_size"][1] == 0)


def _first_query(options: Options, length_q: int, length_k: int) -> Tensor | int:
    """As an index of the keys."""
    return options["q_offset"][:, None].long() if "q_offset" in options else length_k - length_q


def _with_keys(q_texts: Tensor, options: Options, key: Tensor) -> Texts:
    """In self-attention, the keys from a cache belong to the first query's text."""
    batch, length_q, length_k = *q_texts.shape, key.shape[2]
    if length_q == length_k:
        return q_texts, q_texts
    queries = torch.arange(length_k, device=key.device) - _first_query(options, length_q, length_k)
    return q_texts, q_texts.gather(1, queries.clamp(0, length_q - 1).expand(batch, length_k))


def _real_queries(options: Options, query: Tensor, key: Tensor) -> Tensor | None:
    """(batch or 1, queries): False for padding. None if the mask does not single that out."""
    mask = options.get("attn_mask")
    if "kv_segment_ids" in options:
        real = options["kv_segment_ids"] >= 0
    elif mask is not None and mask.dim() == 4 and mask.shape[1:3] == (1, 1):
        real = mask[:, 0, 0] if mask.dtype is torch.bool else mask[:, 0, 0] == 0
    else:
        return None
    length_q, length_k = query.shape[2], key.shape[2]
    if length_q == length_k:
        return real
    if not _is_causal(options):
        return None
    keys = torch.arange(length_q, device=key.device) + _first_query(options, length_q, length_k)
    return real.gather(1, keys.clamp(0, length_k - 1).expand(real.shape[0], length_q))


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
