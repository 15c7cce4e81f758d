"""A pass as one score matrix for each head."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._backends.pairs import all_of, biased_scores
from ..._problem import Problem, Results, accumulation_dtype, features, is_autocasting, present
from .checks import unless
from .program import modified
from .tokens import of_each_query, tokens_of, unpaged

_FEATURES = features.WINDOWS | features.PACKING | features.SEGMENTS | features.PROGRAM
_FEATURES |= {"mask", "slopes", "q_offsets", "block_table", "softcap", "deterministic"}
_FEATURES |= {features.derivative_in("mask")}


class _Softmax(NamedTuple):
    weights: Tensor  # (batch, heads, queries, keys); any finite values in a row with no key
    has_no_key: Tensor  # (batch, heads, queries, 1)
    lse: Tensor
    visible: Tensor | None


def run_in_plain_ops(problem: Problem) -> Results:
    """For a problem whose tokens come before its heads."""
    _check_is_exportable(problem)
    kind = problem.q.device.type
    with torch.autocast(kind, enabled=False) if is_autocasting(kind) else nullcontext():
        return _results(problem)


def _check_is_exportable(problem: Problem) -> None:
    if problem.options.dropout_p:
        raise ValueError(
            f"dropout_p must be 0 in an ONNX export, got {problem.options.dropout_p}; "
            "call model.eval(), and pass dropout_p=0.0 unless self.training"
        )
    if problem.kind != "forward" and not _asks_for_weights(problem):
        raise NotImplementedError(f"attention's {problem.kind} pass cannot be exported to ONNX")
    if problem.q.dim() != 4 or (problem.packed and not _surely_equal(problem.q.shape[0], 1)):
        raise NotImplementedError("a program with attention under vmap cannot be exported to ONNX")
    if unknown := features.used_by(problem) - _FEATURES:
        raise NotImplementedError(f"{features.describe(min(unknown))} cannot be exported to ONNX")


def _asks_for_weights(problem: Problem) -> bool:
    """They are the gradient of the lse in a mask that has their shape."""
    if problem.kind != "backward" or problem.needs != {"mask"}:
        return False
    (batch, queries, heads, _), keys = problem.q.shape, problem.k.shape[1]
    sizes = map(_surely_equal, present(problem.mask).shape, (batch, heads, queries, keys))
    return problem.cotangents[0].out is None and all(sizes)


def _results(problem: Problem) -> Results:
    weights, has_no_key, lse, visible = _softmax(problem)
    if problem.cotangents:
        gradient = weights * present(problem.cotangents[0].lse).unsqueeze(3)
        return {"mask": gradient.masked_fill(has_no_key, 0.0).to(present(problem.mask).dtype)}
    values = _for_each_head(problem, problem.v)
    if visible is not None:  # padding may hold NaN, which a weight of 0 would not remove
        is_seen = visible.to(torch.int32).sum(-2).unsqueeze(-1) > 0
        values = values.masked_fill(~is_seen, 0.0)
    out = (weights @ values).masked_fill(has_no_key, 0.0)
    return {"out": out.transpose(1, 2).to(problem.q.dtype).contiguous(), "lse": lse}


def _softmax(problem: Problem) -> _Softmax:
    scores, visible = _scores(problem)
    peak = scores.detach().amax(3, keepdim=True)
    has_no_key = peak == -torch.inf
    scores, peak = scores.masked_fill(has_no_key, 0.0), peak.masked_fill(has_no_key, 0.0)
    lse = (scores - peak).exp().sum(3, keepdim=True).log() + peak
    lse = lse.masked_fill(has_no_key, -torch.inf).squeeze(3)
    return _Softmax(scores.softmax(3), has_no_key, lse, visible)


def _scores(problem: Problem) -> tuple[Tensor, Tensor | None]:
    """The scores, which are -inf where a pair is hidden, and the pairs that no option hides."""
    options, tokens = problem.options, tokens_of(problem)
    keys = _for_each_head(problem, problem.k)
    queries = problem.q.transpose(1, 2).to(keys.dtype)
    scores = _scaled(queries, options.scale) @ keys.transpose(2, 3)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    by_mask_mod = fault = None
    if options.program is not None:
        scores, by_mask_mod, fault = modified(problem, tokens, scores)
    ahead = tokens.keys - (tokens.queries + tokens.offset)
    slopes = None if problem.slopes is None else of_each_query(problem.slopes, tokens.sequences)
    mask = None if problem.mask is None else _repeated(problem.mask, 0, problem.q.shape[0])
    shown = all_of(tokens.together, by_mask_mod)
    scores, visible = biased_scores(scores, ahead, options, slopes, mask, shown)
    if fault is not None:
        scores = unless(fault if visible is None else fault & visible, scores)
    return scores, None if visible is None else visible[(None,) * (4 - visible.dim())]


def _scaled(queries: Tensor, scale: float | None) -> Tensor:
    dim: Any = queries.shape[3]
    if scale is None and isinstance(dim, Tensor):
        # Not rsqrt: onnxruntime breaks a graph that multiplies an idle cast by a reciprocal.
        return queries / dim.to(queries.dtype).sqrt()
    return queries * (dim**-0.5 if scale is None else scale)


def _for_each_head(problem: Problem, keys: Tensor) -> Tensor:
    """k or v as (batch, heads, keys, dim), in the accumulation dtype."""
    keys = unpaged(problem, keys).transpose(1, 2).to(accumulation_dtype(keys.dtype))
    return _repeated(keys, 1, problem.q.shape[2])


def _repeated(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Each slice repeated, until the axis has this size or broadcasts to it."""
    own = tensor.shape[axis]
    if _surely_equal(own, size) or _surely_equal(own, 1):
        return tensor
    places = torch.arange(size, device=tensor.device) * own
    return tensor.index_select(axis, places // size)


def _surely_equal(a: int, b: int) -> bool:
    """Asking a SymInt outright would tie the graph to the answer."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    is_equal: Any = a == b
    return (
        statically_known_true(is_equal) if isinstance(is_equal, torch.SymBool) else bool(is_equal)
    )
