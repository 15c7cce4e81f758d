"""Fills a recipe with values, on the CPU and from a generator of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from ..._problem import (
    ROLES,
    CacheStep,
    Header,
    Problem,
    Slot,
    compact,
    flatten,
    present,
    unchanged,
)
from .comparison import uses_tf32
from .recipe import Lengths, Operand, Recipe

_HIDDEN_SHARE = 0.25  # of the pairs under a mask
_STEEPEST_SLOPE = 0.03
_SEGMENTS = 3
_KEYS_AFTER_PADDING = 19  # before the first query; so few that no window hides the padding too
_MOST_PAGED_QUERIES = 5  # of a sequence in a step over a KV cache
_COMMON_SCORE = 100.0
_JUST_SHORT_OF_A_TF32_STEP = 1 + 2**-10 - 2**-20


def sample(recipe: Recipe, call: Problem) -> Problem:
    """Its saved results are placeholders, of the right dtype and memory order."""
    generator = torch.Generator().manual_seed(0)
    header, tensors = flatten(call)
    given = dict(zip(header.slots, tensors, strict=True))
    made: dict[Slot, Tensor] = {}
    for operand in recipe.operands:
        if operand.shape is None:
            own = given[operand.slot].detach()[(slice(2),) * len(call.batch_shape)]
            if operand.slot.name == "sequence_ids":
                own = own[..., : len(recipe.lengths.queries)]
            made[operand.slot] = _from_the_call(own.cpu(), operand.slot, generator)
            continue
        values = _values(operand, recipe.lengths, generator).to(operand.dtype)
        if uses_tf32(operand.dtype):  # a steep score_mod would magnify the rounding of a score
            values = values.bfloat16().float()
        if operand.heads_first:
            values = values.transpose(-3, -2).contiguous().transpose(-3, -2)
        made[operand.slot] = values.expand(operand.shape)
    header = Header(
        tuple(made),
        recipe.terms,
        recipe.results,
        recipe.options,
        result_layout=recipe.result_layout,
    )
    problem = header.problem(made.values()).with_options(
        program_floats=call.options.program_floats, program_integers=call.options.program_integers
    )
    if problem.options.cache_step and problem.layout.block_table is not None:
        return _as_paged_step(problem, CacheStep(*problem.options.cache_step))
    if problem.options.cache_step and problem.layout.q_offsets is not None:
        return _as_dense_step(problem, CacheStep(*problem.options.cache_step))
    if problem.packed and recipe.lengths.queries == recipe.lengths.keys:
        shared = problem.layout._replace(cu_seqlens_k=problem.layout.cu_seqlens_q)
        return problem._replace(layout=shared)
    return problem


def _as_dense_step(problem: Problem, promise: CacheStep) -> Problem:
    """Rows use most of their slots, or as few as they may."""
    layout, queries, slots = problem.layout, problem.q.shape[-3], problem.k.shape[-3]
    ends = torch.full(present(layout.q_offsets).shape, min(slots, (2 * slots + queries) // 3))
    ends[..., 1:, :] = min(slots, queries) * promise.has_own_keys
    layout = layout._replace(q_offsets=ends - queries)
    if layout.q_segments is not None:
        starts = (ends - queries - _KEYS_AFTER_PADDING).clamp(min=0) * promise.is_padded
        slot = torch.arange(slots)
        layout = layout._replace(
            q_segments=torch.zeros_like(layout.q_segments),
            kv_segments=((starts <= slot) & (slot < ends)).long() - 1,
        )
    return problem._replace(layout=layout)


def _as_paged_step(problem: Problem, promise: CacheStep) -> Problem:
    offsets = present(problem.layout.cu_seqlens_k)
    queries, sequences = min(problem.options.max_seqlen_q, _MOST_PAGED_QUERIES), offsets.numel() - 1
    steps = queries * torch.arange(sequences + 1, dtype=offsets.dtype)[None]
    lengths = offsets.diff(prepend=offsets[:, :1])
    lengths[:, 1:].clamp_(min=queries * promise.has_own_keys)
    layout = problem.layout._replace(cu_seqlens_q=steps, cu_seqlens_k=lengths.cumsum(1).int())
    problem = problem.map_tensors(rows=lambda x: x[:, : sequences * queries], keys=unchanged)
    return problem._replace(layout=layout).with_options(max_seqlen_q=queries)


def with_a_common_score(problem: Problem) -> Problem:
    """Adds to every score a large term that TF32 rounds badly. The softmax cancels that error,
    unless a derivative pairs its own scores with the lse of more exact ones."""
    problem = converted(problem, torch.clone)
    columns = {"q": _COMMON_SCORE / problem.scale, "k": _JUST_SHORT_OF_A_TF32_STEP}
    for term, inputs in enumerate(problem.inputs):
        for name, value in columns.items():
            if (tensor := getattr(inputs, name)) is not None:
                compact(tensor)[..., 0] = 0.0 if term else value
    return problem


def with_a_nan_query(problem: Problem) -> Problem:
    """A fused kernel then computes the rows near it again, as it does for huge scores."""
    problem = converted(problem, torch.clone)
    compact(problem.q)[..., problem.q.shape[-3] // 2, 0, 0] = torch.nan
    return problem


def converted(problem: Problem, convert: Callable[[Tensor], Tensor]) -> Problem:
    """What was expanded stays so, and what was one tensor stays one."""
    header, tensors = flatten(problem)
    copies = {id(tensor): convert(compact(tensor)).expand(tensor.shape) for tensor in tensors}
    return header.problem([copies[id(tensor)] for tensor in tensors])


def _from_the_call(own: Tensor, slot: Slot, generator: torch.Generator) -> Tensor:
    if not own.is_floating_point():
        return own
    if slot.term:
        return torch.randn(own.shape, generator=generator).to(own.dtype)
    return own.nan_to_num(0.0, torch.inf, -torch.inf)


def _values(operand: Operand, lengths: Lengths, generator: torch.Generator) -> Tensor:
    shape, (_, term, name) = operand.stored, operand.slot
    if name in ("cu_seqlens_q", "cu_seqlens_k"):
        side = lengths.queries if name == "cu_seqlens_q" else lengths.keys
        return torch.tensor([0, *accumulate(side)]).expand(shape).contiguous()
    if name in ("q_segments", "kv_segments"):
        return _segment_ids(shape)
    if name == "q_offsets":
        return torch.randint(-20, 60, shape, generator=generator)
    if name == "seeds":
        return torch.randint(2**62, shape, generator=generator)
    if name == "block_table":
        blocks = torch.randperm(math.prod(shape[-2:]), generator=generator) + 1
        return blocks.view(shape[-2:]).expand(shape).contiguous()
    if ROLES[name] == "sequences":
        return _STEEPEST_SLOPE * torch.rand(shape, generator=generator)
    values = torch.randn(shape, generator=generator)
    if ROLES[name] != "scores" or term:
        return values
    hidden = _hidden_pairs(shape, generator)
    return ~hidden if operand.dtype is torch.bool else values.masked_fill(hidden, -torch.inf)


def _hidden_pairs(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Holes, padding on both sides, and a query without a key."""
    hidden, margin = torch.rand(shape, generator=generator) < _HIDDEN_SHARE, shape[-1] // 20
    hidden[..., 0, margin] = False
    hidden[..., :margin] = hidden[..., shape[-1] - margin :] = True
    hidden[..., 5:6, :] = True
    return hidden


def _segment_ids(shape: tuple[int, ...]) -> Tensor:
    """Runs whose borders differ between batch rows, then padding."""
    *batch, length = shape
    row = torch.arange(math.prod(batch)).view(*batch, 1)
    ids = (torch.arange(length) + 5 * row) * _SEGMENTS // (length + 5 * row)
    ids[..., length - length // 16 :] = -1
    return ids
