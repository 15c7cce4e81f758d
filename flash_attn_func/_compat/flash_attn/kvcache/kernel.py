"""A decoding step on flash-attn's own KV-cache kernel."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor

from ...._backends import registry, selection
from ...._backends.vendor import alibi, refusals
from ...._backends.vendor.devices import GRID_LIMIT, aligned, is_aligned
from ...._backends.vendor.flash_attn_2 import unpatched
from ...._problem import UNBOUNDED, Inputs, Layout, Options, Problem, present
from ...._settings import this_thread
from ...._torch_internals import (
    forward_mode_active,
    has_values,
    may_carry_tangent,
    transforms_active,
)
from .arguments import Step


def serves(step: Step) -> bool:
    """flash-attn's kernel is invisible to autograd and to tracers."""
    if torch.compiler.is_compiling() or transforms_active() or forward_mode_active():
        return False
    if step.chunk or step.packed_q is not None or step.packed_new is not None:
        return False
    q, k_cache, v_cache = step.q, step.k_cache, step.v_cache
    forced = this_thread.settings.backend
    automatic = registry.AUTOMATIC.get(q.device.type, ())
    if "flash_attn_2" not in (automatic if forced is None else (forced,)):
        return False
    floats = q, k_cache, v_cache, step.k, step.v, step.cos, step.sin, step.slopes
    given = [tensor for tensor in floats if tensor is not None]
    if any(map(may_carry_tangent, given)):  # as under a level that a captured graph has opened
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
        return False
    problem = Problem((Inputs(q, k_cache, v_cache),), Layout(), Options())
    if not has_values(q) or selection.why_not("flash_attn_2", problem):
        return False
    batch, length_q, _, dim = q.shape
    return (
        0 < batch <= GRID_LIMIT
        and 0 < length_q <= step.capacity
        and q.shape[2] > 0
        and dim % 8 == 0
        and dim == v_cache.shape[3]
        and step.scale > 0
        and is_aligned(k_cache)
        and is_aligned(v_cache)
        and (step.k is None or _appends(step))
        and (step.block_table is None or (k_cache.shape[1] % 256 == 0 and step.leftpad is None))
        and (step.cos is None or _rotates(step, step.cos, present(step.sin)))
    )


def _appends(step: Step) -> bool:
    # It writes only the tiles of new keys that it reads, which leaves out those before the window.
    left, new = step.window[0], step.new_tokens
    return new > 0 and (left == UNBOUNDED or new <= step.q.shape[1] + left)


def _rotates(step: Step, cos: Tensor, sin: Tensor) -> bool:
    # It takes a window as wide as the cache for none, and then gives all queries one position.
    narrow = any(0 <= side < step.capacity for side in step.window)
    return (
        cos.dtype == sin.dtype == step.q.dtype
        and cos.shape[1] > 0
        and cos.shape[1] % 8 == 0
        and cos.shape[0] >= step.capacity
        and narrow == step.queries_advance
        and step.rotary_starts is None
    )


def run(step: Step, num_splits: int) -> tuple[Tensor, Tensor]:
    def dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        if tensor is None:
            return None
        tensor = tensor.to(dtype).contiguous()
        fits = tensor.stride(-1) == 1 and tensor.data_ptr() % 16 == 0
        return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)

    q, (left, right) = step.q, step.window
    interface = importlib.import_module("flash_attn.flash_attn_interface")
    result = unpatched(interface.flash_attn_with_kvcache)(
        aligned(q),
        step.k_cache,
        step.v_cache,
        k=None if step.k is None else aligned(step.k),
        v=None if step.v is None else aligned(step.v),
        rotary_cos=dense(step.cos, q.dtype),
        rotary_sin=dense(step.sin, q.dtype),
        cache_seqlens=dense(step.lengths_as_tensor(torch.int32), torch.int32),
        cache_batch_idx=dense(step.cache_rows, torch.int32),
        cache_leftpad=dense(step.leftpad, torch.int32),
        block_table=dense(step.block_table, torch.int32),
        softmax_scale=step.scale,
        causal=right == 0,
        window_size=(left, -1 if right == 0 else right),
        softcap=step.softcap,
        rotary_interleaved=step.interleaved,
        alibi_slopes=dense(step.slopes, torch.float32),
        num_splits=num_splits,
        return_softmax_lse=True,
    )
    if step.k is not None:
        for cache in (step.k_cache, step.v_cache):
            if not cache.is_inference():
                torch.autograd.graph.increment_version(cache)
    out, lse = result
    if step.slopes is not None and alibi.shifts_lse(left, right, step.capacity):
        lse = lse - alibi.dense_shift(step.slopes, q.shape[1], _keys(step))
    refusals.mark_lost_rows(out, lse, _has_key(step))
    # Where it splits the keys, it weights the parts by exp(their lse - lse).
    limit = refusals.LARGEST_FORWARD_LSE if num_splits == 1 else refusals.LARGEST_REBUILDING_LSE
    refusals.refuse_beyond(limit, lse, "KV-cache", "Nothing corrects that kernel")
    return out, lse


def _keys(step: Step) -> Tensor:
    """How many each sequence has, with the new ones."""
    keys = step.lengths_as_tensor() + step.new_tokens
    return keys if step.leftpad is None else keys - step.leftpad


def _has_key(step: Step) -> Tensor | None:
    """None if every query is sure to."""
    length_q, right = step.q.shape[1], step.window[1]
    fewest = 1 if right == UNBOUNDED else max(1, length_q - right)  # keys, for the first query
    if step.new_tokens >= fewest and step.leftpad is None:
        return None
    if fewest == 1:
        return _keys(step)[:, None, None] > 0
    needed = torch.arange(fewest, fewest - length_q, -1, device=step.q.device).clamp_(min=1)
    return _keys(step)[:, None, None] >= needed
