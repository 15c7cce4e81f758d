"""FLOP formulas for `torch.utils.flop_counter`: 2 x query-key pairs x heads x product depths."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._core.operators import OPERATORS, decode
from .._problem import UNBOUNDED, Problem, named, terms_of
from .._ranks.schedule import Ring
from .._torch_internals import has_values, wants_tensors
from .._torch_internals.process_groups import group_named


def _depth(problem: Problem) -> int:
    """The inner dimensions of the pass's matrix products, summed."""
    d, dv = problem.q.shape[-1], problem.v.shape[-1]
    if len(problem.inputs) != 2:
        # Forward, backward, or a bound for higher orders: two full jets in n directions multiply
        # in 3^n products.
        products: int = 3 ** (len(problem.inputs).bit_length() - 1)
        return products * (3 * d + 2 * dv if problem.cotangents else d + dv)
    moving = named(problem.inputs[1])
    tq, tk, tv = "q" in moving, "k" in moving, "v" in moving
    tscores = any(name != "v" for name in moving)
    if problem.kind == "tangent":
        return d * (1 + tq + tk) + dv * (tscores + tv)
    tdout = problem.cotangents[1].out is not None
    return d * (3 + 2 * (tq + tk)) + dv * (2 * tscores + tv + 2 * tdout)


def _readable(*tensors: Tensor | None) -> bool:
    return all(t is None or has_values(t) for t in tensors)


def _all_pairs(problem: Problem) -> int:
    # Compilers estimate costs with symbolic sizes, so nothing here may loop over a size.
    cu_q, cu_k = problem.layout.cu_seqlens_q, problem.layout.cu_seqlens_k
    if cu_q is None or cu_k is None:
        keys = problem.k.shape[-3] if problem.options.ring is None else Ring.of(problem).keys.total
        return math.prod(problem.q.shape[:-2]) * keys
    if _readable(cu_q, cu_k):
        return int((cu_q.diff().long() * cu_k.diff()).sum())
    sequences = math.prod(problem.batch_shape) * (cu_q.shape[-1] - 1)
    return sequences * problem.options.max_seqlen_q * problem.options.max_seqlen_k


def _sequence_shapes(problem: Problem) -> list[tuple[int, int, int]]:
    """(queries, keys, offset) for every sequence; the maxima where offsets cannot be read."""
    layout, options = problem.layout, problem.options
    batch = math.prod(problem.batch_shape)
    if options.ring is not None:
        whole = Ring.of(problem)
        lengths = [(whole.queries.total, whole.keys.total)] * batch
    elif layout.cu_seqlens_q is None or layout.cu_seqlens_k is None:
        lengths = [(problem.q.shape[-3], problem.k.shape[-3])] * batch
    elif _readable(layout.cu_seqlens_q, layout.cu_seqlens_k):
        sides = (cu.diff().flatten().tolist() for cu in (layout.cu_seqlens_q, layout.cu_seqlens_k))
        lengths = list(zip(*sides, strict=True))
    else:
        sequences = batch * (layout.cu_seqlens_q.shape[-1] - 1)
        lengths = [(options.max_seqlen_q, options.max_seqlen_k)] * sequences
    if layout.q_offsets is not None and _readable(layout.q_offsets):
        offsets = layout.q_offsets.flatten().tolist()
    else:
        offsets = [k - q if options.q_offset is None else options.q_offset for q, k in lengths]
    shapes = [(q, k, offset) for (q, k), offset in zip(lengths, offsets, strict=True)]
    if options.ring is None:
        return shapes
    own = whole.queries.spans(group_named(options.ring).rank())
    return [(span.length, k, offset + span.position) for _, k, offset in shapes for span in own]


def _pairs_up_to(queries: int, keys: int, shift: int) -> int:
    """The number of pairs (i, j) with j <= i + shift, by inclusion-exclusion of triangles."""

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    last = queries + shift
    return triangle(last) - triangle(shift) - triangle(last - keys) + triangle(shift - keys)


def _pairs_in_window(problem: Problem) -> int:
    left, right = problem.options.window_left, problem.options.window_right
    total = 0
    for queries, keys, offset in _sequence_shapes(problem):
        total += _pairs_up_to(queries, keys, keys if right == UNBOUNDED else offset + right)
        if left != UNBOUNDED:
            total -= _pairs_up_to(queries, keys, offset - left - 1)
    return total


def _formula(pairs: Callable[[Problem], int]) -> Callable[..., int]:
    def count(*args: Any, **_: Any) -> int:
        problem = decode(args)
        # Its terms share the scores, and the weights' cotangents.
        shared = problem.q.shape[-1] + bool(problem.cotangents) * problem.v.shape[-1]
        depth = shared + sum(_depth(term.problem) - shared for term in terms_of(problem))
        return 2 * pairs(problem) * problem.q.shape[-2] * depth

    return count


def unmasked_flop_mapping() -> dict[Any, Callable[..., int]]:
    """Formulas for `FlopCounterMode(custom_mapping=...)` that count only visible pairs.

    By default masking does not reduce the count, as with torch's own attention. These formulas
    leave out the query-key pairs that `causal` and `window_size` hide, but not those that segments
    or a mask hide. Either way, packed input counts its real lengths, or `max_seqlen` where they
    cannot be read, as on meta tensors.

    A pass counts as this many matrix products, each of 2 * pairs * heads * headdim FLOPs:

    | Pass | Products |
    |---|---|
    | forward | 2 |
    | backward | 5 |
    | tangent | 5, less those of absent tangents |
    | curvature | 12, less those of absent tangents |
    | forward with tangent, as under `jvp` | 6, likewise |
    | backward with curvature, as under `jvp(grad)` | 15, likewise |
    | higher, in n directions | the bound 3^n times forward's or backward's |

    Example:
        >>> from torch.utils.flop_counter import FlopCounterMode
        >>> from flash_attn_func import flash_attn_func
        >>> q = torch.randn(1, 64, 12, 64)
        >>> with FlopCounterMode(display=False, custom_mapping=unmasked_flop_mapping()) as counter:
        ...     out = flash_attn_func(q, q, q, causal=True)
        >>> counter.get_total_flops() == 2 * 2 * (64 * 65 // 2) * 12 * 64
        True
    """
    return {op.overloadpacket: wants_tensors(_formula(_pairs_in_window)) for op in OPERATORS}


register_flop_formula([op.overloadpacket for op in OPERATORS], get_raw=True)(_formula(_all_pairs))
