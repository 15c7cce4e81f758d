"""`attention_weights`: the weights of chosen query rows, as the gradient of their lse in a mask."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.pairs import biased_scores
from .._interface.arguments import DENSE_AXES, dense_request
from .._interface.sinks import Denominator
from .._interface.tensors import as_integers, check_rank
from .._mods.callables import MaskMod, ScoreMod, recording_of, with_program
from .._problem import UNBOUNDED, Inputs, Outputs, Problem, Saved, accumulation_dtype
from .._torch_internals.tracers import is_tracing
from .._tracing.graphs import run_or_record
from .._tracing.indices import checked_indices
from .leaf import leaf


@leaf
def attention_weights(
    q: Tensor,
    k: Tensor,
    rows: int | slice | Sequence[int] | Tensor | None = None,
    *,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    attn_mask: Tensor | None = None,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    sinks: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Tensor:
    """The weights that `flash_attn_func` would give the chosen query rows, before any dropout.

    They are differentiable to any order, and take memory for those rows alone. A row sums to 1, or
    to less if a sink takes a share, or to 0 if it sees no key.

    Args:
        q: (batch, seqlen_q, heads, headdim).
        k: (batch, seqlen_k, kv_heads, headdim).
        rows: An index, a slice or integers of shape (rows,); negative ones count from the end.
            Defaults to all rows. The other options are those of `flash_attn_func`.

    Returns:
        (batch, heads, rows, seqlen_k), in the dtype of `flash_attn_func`'s result.

    Example:
        >>> q, k = torch.randn(2, 1, 1000, 4, 16)
        >>> attention_weights(q, k, rows=[0, -1], causal=True).shape
        torch.Size([1, 4, 2, 1000])
    """
    check_rank("k", k, DENSE_AXES)
    request = dense_request(
        q, k, k,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, attn_mask=attn_mask, q_segment_ids=q_segment_ids,
        kv_segment_ids=kv_segment_ids, q_offset=q_offset, sinks=sinks,
    )  # fmt: skip
    chosen = _as_rows(rows, q.shape[1], q.device)
    problem = _for_rows(request.problem, chosen)
    if score_mod is not None or mask_mod is not None:
        recording = recording_of(score_mod, mask_mod, q)
        problem = with_program(problem, recording.with_positions("query", chosen))

    forward = run_or_record(problem)
    lse = forward["lse"]
    if request.sinks is None:
        share = torch.ones_like(lse)
    else:
        share = Denominator.of(lse, request.sinks).share_of_keys()
    pullback = problem._replace(
        saved=Saved(forward["out"], lse),
        cotangents=(Outputs(lse=share),),
        needs=frozenset(["mask"]),
    )
    return run_or_record(pullback)["mask"].to(request.dtype)


def _as_rows(rows: object, length: int, device: torch.device) -> Tensor:
    if rows is None or isinstance(rows, slice):
        return torch.arange(length, device=device)[slice(None) if rows is None else rows]
    indices = as_integers("rows", list(rows) if isinstance(rows, range) else rows, device)
    if indices.dim() > 1:
        raise ValueError(f"rows must have shape (rows,), got {tuple(indices.shape)}")
    indices = indices.reshape(-1)
    wrapped = torch.where((indices < 0) & (indices >= -length), indices + length, indices)
    return checked_indices(wrapped, length, "rows, counted from the start,")


def _for_rows(problem: Problem, rows: Tensor) -> Problem:
    """The problem of these rows alone. Its mask is as large as the weights, and holds whatever
    depends on a row's position."""
    q, k, layout = problem.q[:, rows], problem.k, problem.layout
    shape = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    values = k.new_zeros(()).expand(*k.shape[:3], 1)
    segments = None if layout.q_segments is None else layout.q_segments[:, rows]
    return problem._replace(
        inputs=(Inputs(q=q, k=k, v=values, mask=_bias(problem, rows).expand(shape)),),
        layout=layout._replace(q_segments=segments, q_offsets=None),
    ).with_options(q_offset=None, window_left=UNBOUNDED, window_right=UNBOUNDED)


def _bias(problem: Problem, rows: Tensor) -> Tensor:
    mask, slopes, offsets = problem.mask, problem.slopes, problem.layout.q_offsets
    positions = rows.unsqueeze(-1) + (
        problem.offset if offsets is None else offsets[..., None, None]
    )
    ahead = torch.arange(problem.k.shape[1], device=rows.device) - positions
    if mask is not None and is_tracing():  # the example's one query may be several in a later call
        mask = mask.expand(-1, -1, problem.q.shape[1], -1)[:, :, rows]
    elif mask is not None and mask.shape[2] != 1:
        mask = mask[:, :, rows]
    zero = torch.zeros((), dtype=accumulation_dtype(problem.q.dtype), device=rows.device)
    slopes = None if slopes is None else slopes[:, 0, :, None, None]
    return biased_scores(zero, ahead, problem.options, slopes, mask)[0]
