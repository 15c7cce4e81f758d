"""Attends to the slots of a cache that are in use, where they lie."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...._api.leaf import leaf
from ...._interface.arguments import Request, as_max_seqlen
from ...._interface.attend import attend
from ...._interface.paging import with_pages_copied
from ...._interface.scalars import LONGEST
from ...._interface.scale import with_scale
from ...._interface.tensors import FP8, as_int32, attention_dtype
from ...._problem import Inputs, Layout, Options, Problem, device_type, is_autocasting
from ...._problem.keeping import is_recorded, savable
from ...._settings import this_thread
from ...._torch_internals.onnx_export import lengths_of
from ...._torch_internals.tracers import is_compiling_only, is_jit_tracing
from ..repacking import as_batch, at_most, cut_into_chunks, offsets_of
from .arguments import Step


def attend_to_cache(q: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """out and lse, once the new tokens are in the cache. Packed queries stay one batch row."""
    if step.block_table is step.cache_rows is None and step.packed_q is None and not step.chunk:
        return _attend_to_rows(q, step)
    return _attend_to_pages(q, step)


def with_fewest_slots(step: Step) -> Step:
    """For a caller that has to copy the cache: only the sequences' own pages, if those are fewer.
    Sequences may share pages, so they can also be many more."""
    longest, table = step.longest, step.block_table
    k, v, own = step.k_cache, step.v_cache, step.cache_rows
    if table is not None:
        own = table = table[:, : (longest + k.shape[1] - 1) // k.shape[1]]
    else:
        rows = step.batch if own is None else k.shape[0]
        k, v = k[:rows, :longest], v[:rows, :longest]
    step = step.changed(k_cache=k, v_cache=v, block_table=table, capacity=longest)
    if own is None or (step.is_traced and not is_compiling_only()):  # a saved graph serves any size
        return step
    # torch cannot add up the gradients of an index in fp8.
    if (k.dtype is FP8 and (k.requires_grad or v.requires_grad)) or own.numel() >= k.shape[0]:
        return step
    if table is not None:
        table = torch.arange(table.numel(), device=k.device).view(table.shape)
    k, v = (cache.index_select(0, own.flatten()) for cache in (k, v))
    return step.changed(k_cache=k, v_cache=v, block_table=table, cache_rows=None)


def _attend_to_rows(q: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """Sequence b is in row b. A causal edge or segment ids hide the slots that it does not use."""
    batch, length_q, _, _ = q.shape
    k = step.slots_of(step.k_cache, 0, step.longest)
    v = step.slots_of(step.v_cache, 0, step.longest)
    left, right = step.window
    layout: dict[str, Any] = {}
    if isinstance(step.lengths, Tensor) or step.leftpad is not None:
        shift, lengths = step.added - length_q, step.lengths_as_tensor()
        offsets = (lengths if type(shift) is int and shift == 0 else lengths + shift)[:, None]
        layout["q_offsets"] = offsets
        if not is_jit_tracing() and length_q == 1:  # a lone query has no key to its right
            right = 0
        if right != 0 or step.leftpad is not None:
            slots = torch.arange(step.longest, device=q.device)
            in_use = slots < offsets + length_q
            if step.leftpad is not None:
                in_use = in_use & (slots >= step.leftpad[:, None])
            layout["q_segments"] = offsets.new_zeros(batch, length_q)
            layout["kv_segments"] = in_use.long() - 1
    slopes = None if step.slopes is None else step.slopes[:, None]
    promise = _promise(step, is_padded=step.leftpad is not None)
    return attend_checked(
        q, k, v, slopes, step.softmax_scale, (left, right), step.softcap, promise,
        sinks=step.sinks, **layout,
    )  # fmt: skip


def _attend_to_pages(q: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    (rows, length_q), longest = q.shape[:2], step.longest
    sequences = torch.arange(step.batch, device=q.device)
    lengths_k, starts = step.lengths_as_tensor() + step.added, step.leftpad
    if starts is not None:
        lengths_k = lengths_k - starts
    if step.packed_q is None:
        cu_q = torch.arange(rows + 1, dtype=torch.int32, device=q.device) * length_q
        longest_q = length_q
    else:
        cu_q, longest_q = offsets_of(step.packed_q.lengths), step.packed_q.longest
    if step.chunk:
        sequences, firsts, lengths_k, cu_q = cut_into_chunks(
            lengths_of(cu_q.long()), lengths_k, step.chunk, rows * length_q, every_key=False
        )
        starts = firsts if starts is None else firsts + starts[sequences]
        longest, longest_q = at_most(longest, step.chunk), at_most(longest_q, step.chunk)
    k, v, table = step.k_cache, step.v_cache, step.block_table
    if starts is not None:
        k, v, table = _pages_from(starts, step, sequences, longest)
    elif table is None:  # each row is one page
        table = (sequences if step.cache_rows is None else step.cache_rows)[:, None]
    q, slopes = q.flatten(0, 1)[None], None if step.slopes is None else step.slopes[None]
    # Shared pages can hold more keys than offsets can count. Without a promise, that is checked.
    may_overflow = not step.is_traced and step.batch * longest > LONGEST
    is_regular = step.packed_q is None and not step.chunk and not may_overflow
    promise = _promise(step, is_padded=False) if is_regular else ()
    out, lse = attend_checked(
        q, k, v, slopes, step.softmax_scale, step.window, step.softcap, promise, longest_q, longest,
        cu_seqlens_q=as_int32(cu_q)[None], cu_seqlens_k=as_int32(offsets_of(lengths_k))[None],
        block_table=as_int32(table)[None], sinks=step.sinks,
    )  # fmt: skip
    return as_batch(out, lse, rows, length_q)


def _promise(step: Step, is_padded: bool) -> tuple[int, ...]:
    """The fields of a CacheStep. A graph serves other sizes too, so it compares none."""
    has_own_keys = (
        not step.is_traced and step.packed_new is None and step.new_tokens >= step.q.shape[1]
    )
    return step.splits, int(has_own_keys), int(is_padded)


@leaf
def attend_checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    scale: float | Tensor | None,
    window: tuple[int, int],
    softcap: float,
    cache_step: tuple[int, ...],
    longest_q: int | None = None,
    longest_k: int | None = None,
    sinks: Tensor | None = None,
    **layout: Tensor,
) -> Any:
    """(out, lse) for the operands of a Problem, which need no second check."""
    if q.dtype is torch.float32 and is_autocasting(device_type(q)):  # half types stay in place
        q, k, v = (x.to(attention_dtype(x)) for x in (q, k, v))
    dtype, number = q.dtype, None
    if scale is not None:
        q, k, v, number = with_scale(q, k, v, scale, has_dropout=False)
    options = Options(
        window_left=window[0],
        window_right=window[1],
        scale=number,
        softcap=softcap,
        backend=this_thread.settings.backend,
        cache_step=tuple(cache_step),
    )
    inputs = Inputs(q, k, v, slopes=None if slopes is None else savable(slopes))
    problem = Problem((inputs,), Layout(**layout), options)
    if "block_table" in layout:
        problem = problem.with_options(
            max_seqlen_q=as_max_seqlen("max_seqlen_q", longest_q, q.shape[1]),
            max_seqlen_k=as_max_seqlen("max_seqlen_k", longest_k, k.shape[0] * k.shape[1]),
        )
        problem = with_pages_copied(problem) if is_recorded(*inputs) else problem
    return attend(Request(problem, dtype, sinks, return_lse=True, return_attn_probs=False))


def _pages_from(
    starts: Tensor, step: Step, sequences: Tensor, longest: int
) -> tuple[Tensor, Tensor, Tensor]:
    """k, v and a table for keys that begin at these slots. A sequence starts with a page, so the
    pages are cut into smaller ones, of one slot if need be."""
    size, page_size = 1, step.k_cache.shape[1]
    if step.leftpad is None and not step.is_traced:
        size = math.gcd(page_size, step.chunk)
    caches = step.k_cache, step.v_cache
    if size != page_size and any(x.stride(0) != page_size * x.stride(1) for x in caches):
        step = with_fewest_slots(step)  # cutting such pages copies them
        size, page_size = 1, step.k_cache.shape[1]
    slots = starts[:, None] + torch.arange(0, longest, size, device=starts.device)
    blocks, slots = step.cache_index(sequences[:, None], slots.clamp(max=step.capacity - 1))
    k, v = step.k_cache, step.v_cache
    if size == 1:
        return k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None], blocks * page_size + slots
    k, v = (cache.unflatten(1, (page_size // size, size)).flatten(0, 1) for cache in (k, v))
    return k, v, (blocks * page_size + slots) // size
