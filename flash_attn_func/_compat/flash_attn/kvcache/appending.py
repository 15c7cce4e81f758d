"""A decoding step in torch operations: rotate, write the new keys, and attend."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...._interface.tensors import FP8
from ...._problem import present
from ...._torch_internals import may_carry_derivative, transforms_active
from ...._torch_internals.tracers import is_compiling_only, is_tracing
from ...._tracing.cache_writes import written_slots
from ...._tracing.indices import checked_indices
from ..repacking import offsets_of, positions_from, token_positions
from ..rotation import rotate
from .arguments import Packing, Step
from .attention import attend_to_cache

Attend = Callable[[Tensor, Step], tuple[Tensor, Tensor]]
Index = tuple[Tensor, Tensor]  # along a cache's first two axes
_LARGEST_FP8 = torch.finfo(FP8).max


def append_and_attend(step: Step, attend: Attend = attend_to_cache) -> tuple[Tensor, Tensor]:
    """`attend` gets the rotated queries, once the new tokens are in the cache."""
    if step.k is None or step.v is None:
        return attend(step.q, step)
    q, k = _rotated_queries_and_keys(step, step.k)
    if step.is_traced:  # a graph holds no handler
        sequences, slots = _new_slots(step)
        if step.packed_q is not None:  # adds 0, so that a compiler checks the lengths first
            slots = slots + step.packed_q.lengths.clamp(max=0).sum()
        places = step.cache_index(sequences, slots if is_compiling_only() else written_slots(slots))
        # `cache[places] = new` would drop the leading axes that have size 1 in the example.
        step.k_cache.index_put_(places, k)
        step.v_cache.index_put_(places, step.v)
        return attend(q, step)

    first, index = 0, None
    if type(step.lengths) is int and step.block_table is step.cache_rows is None:
        first = step.lengths  # so a view holds all the new slots
    else:
        index = step.cache_index(*_new_slots(step))
    overwritten = []
    try:
        for name, cache, new in (("k_cache", step.k_cache, k), ("v_cache", step.v_cache, step.v)):
            if cache.is_inference() and not torch.is_inference_mode_enabled():
                # torch would refuse too, but only after writing.
                raise RuntimeError(f"{name} is an inference tensor: call under inference_mode()")
            target = cache if index else step.slots_of(cache, first, step.new_tokens)
            old = _copy_of(target, index)
            _write(target, index, new)
            overwritten.append((target, old))
        return attend(q, step)
    except BaseException:
        for target, old in reversed(overwritten):
            _write(target, index, old)  # recorded like the write, so derivatives are restored too
        raise


def _copy_of(target: Tensor, index: Index | None) -> Tensor:
    if index is None:
        return target.clone()
    # torch 2.6 cannot index fp8 on the CPU.
    return target.view(torch.uint8)[index].view(FP8) if target.dtype is FP8 else target[index]


def _write(target: Tensor, index: Index | None, values: Tensor) -> Tensor:
    return target.copy_(values) if index is None else target.index_put_(index, values)


def _new_slots(step: Step) -> tuple[Tensor, Tensor]:
    """The sequence and the slot of each new token."""
    starts, count = step.lengths_as_tensor(), step.new_tokens
    if step.packed_new is not None:
        offsets = offsets_of(step.packed_new.lengths)
        sequences, within = token_positions("cu_seqlens", offsets, count)
        return sequences[None], (starts[sequences] + within)[None]
    return torch.arange(step.batch, device=starts.device)[:, None], _runs(starts, count)


def _runs(starts: Tensor, count: int) -> Tensor:
    """(batch, count), from each start on."""
    if not is_tracing() and count == 1:
        return starts.unsqueeze(1)
    return starts.unsqueeze(1) + torch.arange(count, device=starts.device)


def _rotated_queries_and_keys(step: Step, k: Tensor) -> tuple[Tensor, Tensor]:
    """Rotating them as one tensor saves a third of the launches."""
    q = step.q
    if step.cos is None:
        return q, k
    if _can_rotate_together(step, k):
        both = _rotated(step, torch.cat([q, k], 2), None, advances=True)
        return both[:, :, : q.shape[2]], both[:, :, q.shape[2] :]
    rotated_q = _rotated(step, q, step.packed_q, step.queries_advance)
    return rotated_q, _rotated(step, k, step.packed_new, advances=True)


def _can_rotate_together(step: Step, k: Tensor) -> bool:
    """They must have the same positions, and q must pass no derivative or vmap's axis on to k."""
    q = step.q
    if step.is_traced or transforms_active() or may_carry_derivative(q) or may_carry_derivative(k):
        return False
    are_aligned = q.shape[1] == k.shape[1] and (step.queries_advance or q.shape[1] == 1)
    return are_aligned and step.rotates_by_slots and q.dtype is not FP8


def _rotated(step: Step, x: Tensor, packing: Packing | None, advances: bool) -> Tensor:
    cos, sin = present(step.cos), present(step.sin)
    starts = step.lengths_as_tensor() if step.rotary_starts is None else step.rotary_starts
    if packing is None:
        rows = _runs(starts, x.shape[1] if advances else 1)
    else:
        rows = positions_from(starts, offsets_of(packing.lengths), x.shape[1], advances)[0][None]
    if not step.rotates_by_slots:
        source = "cache_seqlens" if step.rotary_starts is None else "rotary_seqlens"
        rule = f"each position from {source} on, as a row of rotary_cos,"
        rows = checked_indices(rows, cos.shape[0], rule)
    if x.dtype is not FP8:
        return rotate(x, cos[rows], sin[rows], step.interleaved)
    wide = rotate(x.float(), cos.float()[rows], sin.float()[rows], step.interleaved)
    return wide.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(FP8)  # a cast would make the excess NaN
