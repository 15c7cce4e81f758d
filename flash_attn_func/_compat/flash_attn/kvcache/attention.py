"""Attends to the slots of a cache that are in use, where they lie."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...._api.flash import flash_attn_func, flash_attn_varlen_func
from ...._backends import selection
from ...._backends.vendor.devices import HALF_TYPES
from ...._interface.tensors import FP8
from ...._problem import UNBOUNDED, Inputs, Layout, Options, Problem
from ...._problem.keeping import is_recorded
from ...._settings import this_thread
from ...._torch_internals import has_values
from ...._torch_internals.onnx_export import lengths_of
from ...._torch_internals.tracers import is_compiling_only, is_jit_tracing, is_readable, is_tracing
from ..repacking import at_most, cut_into_chunks, offsets_of
from .arguments import Step


def attend_to_cache(q: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """out and lse, once the new tokens are in the cache. Packed queries stay one batch row."""
    in_rows = step.block_table is step.cache_rows is None and step.packed_q is None
    if in_rows and not step.chunk and not _is_better_paged(q, step):
        return _attend_to_rows(q, step, _longest(step))
    return _attend_to_pages(q, step, _longest(step))


def with_fewest_slots(step: Step) -> Step:
    """For a caller that has to copy the cache: only the sequences' own pages, if those are fewer.
    Sequences may share pages, so they can also be many more."""
    longest, table = _longest(step), step.block_table
    k, v, own = step.k_cache, step.v_cache, step.cache_rows
    if table is not None:
        own = table = table[:, : (longest + k.shape[1] - 1) // k.shape[1]]
    else:
        rows = step.batch if own is None else k.shape[0]
        k, v = k[:rows, :longest], v[:rows, :longest]
    step = step.changed(k_cache=k, v_cache=v, block_table=table, capacity=longest)
    if own is None or (is_tracing() and not is_compiling_only()):  # a saved graph serves any size
        return step
    # torch cannot add up the gradients of an index in fp8.
    if (k.dtype is FP8 and (k.requires_grad or v.requires_grad)) or own.numel() >= k.shape[0]:
        return step
    if table is not None:
        table = torch.arange(table.numel(), device=k.device).view(table.shape)
    k, v = (cache.index_select(0, own.flatten()) for cache in (k, v))
    return step.changed(k_cache=k, v_cache=v, block_table=table, cache_rows=None)


def _longest(step: Step) -> int:
    """A bound on the slots in use, found without waiting for a device."""
    ends = step.lengths + step.added
    if not isinstance(ends, Tensor):
        return ends
    if is_readable(ends) and ends.is_cpu and ends.numel() > 0:
        return int(ends.max())
    return step.capacity


def _is_better_paged(q: Tensor, step: Step) -> bool:
    """Whether the best back end reads rows of unequal lengths only as pages, as flash does."""
    if is_tracing() or not isinstance(step.lengths, Tensor) or step.leftpad is not None:
        return False
    if q.dtype not in HALF_TYPES or q.numel() == 0 or not has_values(q):
        return False
    if is_recorded(q, step.k_cache, step.v_cache, step.slopes):  # pages would be copied
        return False
    offsets = step.lengths.new_zeros((1, len(q) + 1), dtype=torch.int32)
    layout = Layout(cu_seqlens_q=offsets, cu_seqlens_k=offsets, block_table=offsets[:, 1:, None])
    slopes = None if step.slopes is None else step.slopes[None]
    inputs = Inputs(q.flatten(0, 1)[None], step.k_cache, step.v_cache, slopes=slopes)
    options = Options(
        max_seqlen_q=q.shape[1],
        max_seqlen_k=step.capacity,
        window_left=step.window[0],
        window_right=step.window[1],
        softcap=step.softcap,
        backend=this_thread.settings.backend,
    )
    problem = Problem((inputs,), layout, options)
    for name in selection.candidates(problem):
        if "q_segments" in selection.load(name).features:
            return False
        if selection.reads_pages_in_place(name, problem):
            return True
    return False


def _attend_to_rows(q: Tensor, step: Step, longest: int) -> tuple[Tensor, Tensor]:
    """Sequence b is in row b. Segment ids hide the slots that it does not use."""
    batch, length_q = q.shape[:2]
    options = _score_options(step)
    if isinstance(step.lengths + step.added, Tensor) or step.leftpad is not None:
        ends = step.lengths_as_tensor() + step.added
        slots = torch.arange(longest, device=q.device)
        in_use = slots < ends[:, None]
        if step.leftpad is not None:
            in_use = in_use & (slots >= step.leftpad[:, None])
        options["q_segment_ids"] = ends.new_zeros(batch, length_q)
        options["kv_segment_ids"] = in_use.long() - 1
        if _sees_all_in_use(step):
            options["window_size"] = None
        else:
            options["q_offset"] = ends - length_q
    k, v = step.k_cache[:batch, :longest], step.v_cache[:batch, :longest]
    return flash_attn_func(q, k, v, return_lse=True, **options)


def _sees_all_in_use(step: Step) -> bool:
    """Whether a query's position is of no account. A lone query has no key to its right."""
    left, right = step.window
    if step.slopes is not None or left != UNBOUNDED:
        return False
    return right == UNBOUNDED or (not is_jit_tracing() and step.q.shape[1] == 1)


def _attend_to_pages(q: Tensor, step: Step, longest: int) -> tuple[Tensor, Tensor]:
    rows, length_q = q.shape[:2]
    sequences = torch.arange(step.batch, device=q.device)
    lengths_k, starts = step.lengths_as_tensor() + step.added, step.leftpad
    if starts is not None:
        lengths_k = lengths_k - starts
    if step.packed_q is None:
        cu_q, longest_q = torch.arange(rows + 1, device=q.device) * length_q, length_q
    else:
        cu_q, longest_q = offsets_of(step.packed_q.lengths), step.packed_q.longest
    if step.chunk:
        sequences, firsts, lengths_k, cu_q = cut_into_chunks(
            lengths_of(cu_q), lengths_k, step.chunk, rows * length_q, every_key=False
        )
        starts = firsts if starts is None else firsts + starts[sequences]
        longest, longest_q = at_most(longest, step.chunk), at_most(longest_q, step.chunk)
    if starts is not None:
        k, v, table = _pages_from(starts, step, sequences, longest)
    else:
        k, v = step.k_cache, step.v_cache
        own_rows = sequences if step.cache_rows is None else step.cache_rows  # a page each
        table = own_rows[:, None] if step.block_table is None else step.block_table
    out, lse = flash_attn_varlen_func(
        q.flatten(0, 1), k, v, cu_q, offsets_of(lengths_k), longest_q, longest,
        block_table=table, return_lse=True, **_score_options(step),
    )  # fmt: skip
    lse = lse.reshape(lse.shape[0], rows, length_q).transpose(0, 1).contiguous()
    return out.reshape(rows, length_q, *out.shape[1:]), lse


def _pages_from(
    starts: Tensor, step: Step, sequences: Tensor, longest: int
) -> tuple[Tensor, Tensor, Tensor]:
    """k, v and a table for keys that begin at these slots. A sequence starts with a page, so the
    pages are cut into smaller ones, of one slot if need be."""
    size, page_size = 1, step.k_cache.shape[1]
    if step.leftpad is None and not is_tracing():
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


def _score_options(step: Step) -> dict[str, Any]:
    return {
        "softmax_scale": step.softmax_scale,
        "window_size": step.window,
        "softcap": step.softcap,
        "alibi_slopes": step.slopes,
    }
