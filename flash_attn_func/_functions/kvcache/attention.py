"""Attends to the slots of a cache that are in use, where they lie."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._backends import selection
from ..._backends.vendor.devices import HALF_TYPES
from ..._interface.tensors import is_recorded
from ..._problem import UNBOUNDED, Inputs, Layout, Options, Problem, present
from ..._settings import this_thread
from ..._torch_internals import has_values
from ..._torch_internals.tracers import is_readable, is_tracing
from ..flash import flash_attn_func, flash_attn_varlen_func
from .arguments import Step


def attend_to_cache(q: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """out and lse, once the new tokens are in the cache."""
    ends = step.lengths + step.new_tokens
    longest = step.capacity if isinstance(ends, Tensor) else ends
    if isinstance(ends, Tensor) and is_readable(ends) and ends.is_cpu and ends.numel() > 0:
        longest = int(ends.max())
    if step.block_table is step.cache_rows is None and not _is_better_paged(q, step):
        return _attend_to_rows(q, step, longest)
    return _attend_to_pages(q, step, longest)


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
    if isinstance(step.lengths + step.new_tokens, Tensor) or step.leftpad is not None:
        ends = step.lengths_as_tensor() + step.new_tokens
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
    return right == UNBOUNDED or (not torch.jit.is_tracing() and step.q.shape[1] == 1)


def _attend_to_pages(q: Tensor, step: Step, longest: int) -> tuple[Tensor, Tensor]:
    batch, length_q = q.shape[:2]
    sequences = torch.arange(batch, device=q.device)[:, None]
    lengths = step.lengths_as_tensor() + step.new_tokens
    if step.leftpad is not None:
        lengths = lengths - step.leftpad
        k, v, table = _without_leftpad(step, sequences, longest)
    else:
        rows = sequences if step.cache_rows is None else step.cache_rows[:, None]  # a page each
        k, v = step.k_cache, step.v_cache
        table = rows if step.block_table is None else step.block_table
    cu_q = torch.arange(batch + 1, device=q.device) * length_q
    out, lse = flash_attn_varlen_func(
        q.flatten(0, 1), k, v, cu_q, F.pad(lengths.cumsum(0), (1, 0)), length_q, longest,
        block_table=table, return_lse=True, **_score_options(step),
    )  # fmt: skip
    lse = lse.reshape(lse.shape[0], batch, length_q).transpose(0, 1).contiguous()
    return out.reshape(batch, length_q, *out.shape[1:]), lse


def _without_leftpad(step: Step, sequences: Tensor, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    """k, v and a table. A sequence starts with a page, so each slot becomes one."""
    slots = present(step.leftpad)[:, None] + torch.arange(longest, device=sequences.device)
    blocks, slots = step.cache_index(sequences, slots.clamp(max=longest - 1))
    k, v, page_size = step.k_cache, step.v_cache, step.k_cache.shape[1]
    if any(cache.stride(0) != page_size * cache.stride(1) for cache in (k, v)):
        return k[blocks, slots], v[blocks, slots], sequences  # flattening would copy all rows
    return k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None], blocks * page_size + slots


def _score_options(step: Step) -> dict[str, Any]:
    return {
        "softmax_scale": step.softmax_scale,
        "window_size": step.window,
        "softcap": step.softcap,
        "alibi_slopes": step.slopes,
    }
