"""`flash_attn_with_kvcache`: one decoding step over a cache that is updated in place."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._interface.scalars import as_bool, as_int
from ..._ops.cache_writes import written_slots
from ..._torch_internals.tracers import is_compiling_only, is_tracing
from ..overloads import FlashAttnWithKvcache, typed_as
from ..rotation import rotate
from . import kernel
from .arguments import Step, checked_step
from .attention import attend_to_cache
from .probe import is_proved


@typed_as(FlashAttnWithKvcache)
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
) -> Any:
    """Append k and v to the cache in place, then attend to it. For inference.

    Call it under `torch.no_grad()`. Otherwise autograd records the write like any in-place
    operation, so a derivative is either right or an error, and the cache keeps the graph alive.
    Every argument is checked before anything is written; on a GPU, tensor values are checked by a
    device-side assert. Slots that are not in use may hold anything, NaN included.

    flash-attn's own kernel runs if it is installed and can serve the call, but not if an input
    requires grad, under a `torch.func` transform or under `torch.compile`. Otherwise torch
    operations write the new keys and our attention reads the cache, gathering a copy if it is paged
    or indexed. If that attention raises, the write is undone, except in a compiled or traced graph.

    Unlike flash-attn's, it takes any page size and any even rotary dim, and pages together with
    `cache_leftpad`. Under a window as wide as the cache it still rotates each query by its own
    position, where flash-attn gives them all one.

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
        cache_batch_idx: (batch,), the cache row of each sequence.
        cache_leftpad: (batch,), the first slot of each sequence.
        block_table: (batch, pages), the blocks that hold each sequence.
        softmax_scale: As in `flash_attn_func`, like causal, window_size, softcap and alibi_slopes.
        rotary_interleaved: Pair feature 2i with 2i + 1, rather than i with i + rotary_dim / 2.
        num_splits: How many ways flash-attn's kernel splits the keys; 0 lets it choose.
        return_softmax_lse: Return (out, lse). lse is +inf for a row with no key.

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
        window_size=window_size, softcap=softcap, slopes=alibi_slopes,
    )  # fmt: skip
    fused = partial(kernel.run, num_splits=num_splits)
    if not is_tracing() and kernel.serves(step) and is_proved(step, fused, _append_and_attend):
        out, lse = fused(step)
        return (out, lse) if return_softmax_lse else out
    out, lse = _append_and_attend(step)
    return (out, lse.masked_fill(lse == -torch.inf, torch.inf)) if return_softmax_lse else out


def _append_and_attend(step: Step) -> tuple[Tensor, Tensor]:
    if step.k is None or step.v is None:
        return attend_to_cache(step.q, step)
    q, k = _rotated(step, step.k)
    if is_tracing():  # a graph holds no handler
        slots = _positions(step, step.new_tokens)
        places = _places(step, slots if is_compiling_only() else written_slots(slots))
        # `cache[places] = new` would drop the leading axes that have size 1 in the example.
        step.k_cache.index_put_(places, k)
        step.v_cache.index_put_(places, step.v)
        return attend_to_cache(q, step)

    index: tuple[Tensor, Tensor] | tuple[slice, slice]
    if type(step.lengths) is int and step.block_table is step.cache_rows is None:
        index = slice(step.q.shape[0]), slice(step.lengths, step.lengths + step.new_tokens)
    else:
        index = _places(step, _positions(step, step.new_tokens))
    overwritten = []
    try:
        for name, cache, new in (("k_cache", step.k_cache, k), ("v_cache", step.v_cache, step.v)):
            if cache.is_inference() and not torch.is_inference_mode_enabled():
                # torch would refuse too, but only after writing.
                raise RuntimeError(f"{name} is an inference tensor: call under inference_mode()")
            old = cache[index].clone() if isinstance(index[0], slice) else cache[index]
            cache[index] = new
            overwritten.append((cache, old))
        return attend_to_cache(q, step)
    except BaseException:
        for cache, old in reversed(overwritten):
            cache[index] = old  # recorded like the write, so that derivatives are restored too
        raise


def _places(step: Step, slots: Tensor) -> tuple[Tensor, Tensor]:
    sequences = torch.arange(step.q.shape[0], device=step.q.device)[:, None]
    return step.cache_index(sequences, slots)


def _positions(step: Step, count: int) -> Tensor:
    """(batch, count), from each sequence's first free slot on."""
    first = step.lengths_as_tensor().unsqueeze(1)
    if not is_tracing() and count == 1:
        return first
    return first + torch.arange(count, device=step.q.device)


def _rotated(step: Step, k: Tensor) -> tuple[Tensor, Tensor]:
    q, cos, sin = step.q, step.cos, step.sin
    if cos is None or sin is None:
        return q, k
    slots = _positions(step, step.new_tokens)
    places = _positions(step, q.shape[1] if step.queries_advance else 1)
    return (
        rotate(q, cos[places], sin[places], step.interleaved),
        rotate(k, cos[slots], sin[slots], step.interleaved),
    )
