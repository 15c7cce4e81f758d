"""`flash_attn_with_kvcache`: one decoding step over a cache that is updated in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...._api.overloads import typed_by_flags
from ...._interface.scalars import as_bool, as_int
from .appending import append_and_attend
from .arguments import checked_step


@typed_by_flags
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    """Append k and v to the cache in place, then attend to it. For inference.

    Call it under `torch.no_grad()`. Otherwise autograd records the write like any in-place
    operation, so a derivative is either right or an error, and the cache keeps the graph alive.
    Every argument is checked before anything is written; on a GPU, tensor values are checked by a
    device-side assert, which is not repeated until torch sees the tensor change. Slots that are not
    in use may hold anything, NaN included.

    Torch operations rotate and write the new keys. Attention then reads the cache in place where
    the back end can, on flash-attn's KV-cache kernel if that is installed. If it raises, the write
    is undone, except in a compiled or traced graph.

    Unlike flash-attn's, it takes any page size and any even rotary dim, and pages together with
    `cache_leftpad` or `cache_batch_idx`. Under a window as wide as the cache it still rotates each
    query by its own position, where flash-attn gives them all one.

    Args:
        q: (batch, seqlen_q, heads, headdim).
        k_cache: (rows, capacity, kv_heads, headdim), or (blocks, page_size, kv_heads, headdim)
            with `block_table`.
        v_cache: As k_cache, with a head dim of its own.
        k: (batch, seqlen_new, kv_heads, headdim), written from slot `cache_seqlens` on.
        v: Likewise.
        rotary_cos: (positions, rotary_dim / 2). New keys are rotated by their slots. Queries are
            rotated likewise under `causal` or a window, and otherwise all by `cache_seqlens`.
        rotary_sin: As rotary_cos.
        cache_seqlens: An int or (batch,), the slots in use before this call. Defaults to all.
        cache_batch_idx: (batch,), each sequence's row of the cache, or of `block_table`.
        cache_leftpad: (batch,), the first slot of each sequence.
        block_table: (batch, pages), the blocks that hold each sequence.
        softmax_scale: As in `flash_attn_func`, like causal, window_size, softcap and alibi_slopes.
        rotary_interleaved: Pair feature 2i with 2i + 1, rather than i with i + rotary_dim / 2.
        num_splits: How many ways flash-attn's kernel splits the keys; 0 lets it choose.
        return_softmax_lse: Return (out, lse). lse is +inf for a row with no key and no sink.
        sinks: (heads,) logits that join each softmax denominator.

    Example:
        >>> q, k, v = torch.randn(3, 2, 1, 4, 8)
        >>> k_cache, v_cache = torch.zeros(2, 2, 32, 4, 8)
        >>> out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=5, causal=True)
        >>> torch.equal(k_cache[:, 5:6], k)
        True
    """
    num_splits = as_int("num_splits", num_splits)
    return_softmax_lse = as_bool("return_softmax_lse", return_softmax_lse)
    step = checked_step(
        q, k_cache, v_cache, k, v,
        cos=rotary_cos, sin=rotary_sin, interleaved=rotary_interleaved,
        cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        block_table=block_table, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, softcap=softcap, slopes=alibi_slopes, num_splits=num_splits,
        sinks=sinks,
    )  # fmt: skip
    out, lse = append_and_attend(step)
    if not return_softmax_lse:
        return out
    return out, lse.masked_fill(lse == -torch.inf, torch.inf).contiguous()
