"""Strategies that give a random call awkward strides, magnitudes or values, each with its oracle.

Each wraps a `Case`, and offers what `check` asks of one.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flash_attn_func as fa

from .cases import Case, among, between, cases
from .compare import assert_accurate, check, outputs

SIMD_WIDTH = 16  # float32 lanes of AVX-512
# A score or a sum with these terms is rounded, so huge magnitudes would leave no right answer.
_INEXACT = {"alibi", "mask", "tensor_scale", "scale", "sinks", "learnable"}


@dataclass(frozen=True)
class _Wrapped:
    case: Case

    @property
    def dtype(self):
        return self.case.dtype

    def dropout_mask(self, backend):
        return self.case.dropout_mask(backend)


def _overlapping(tensor, axis):
    """Successive indices on `axis` are one element apart, as `unfold` makes them."""
    if tensor.numel() == 0:
        return tensor
    moved = tensor.movedim(axis, -2)
    windows = moved.flatten(-2).unfold(-1, moved.shape[-1], 1)
    return windows[..., : moved.shape[-2], :].movedim(-2, axis)


def _expanded(tensor, axis):
    return tensor.narrow(axis, 0, 1).expand_as(tensor) if tensor.numel() else tensor


def _odd_where_size_is_1(tensor, axis):
    """Such axes may have any stride in a tensor that still counts as contiguous."""
    odd = (1, 3, 7, 1)[axis]
    tensor = tensor.contiguous()
    strides = [odd if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(tensor.shape, strides)


_VIEWS = {"overlapping": _overlapping, "expanded": _expanded, "size 1": _odd_where_size_is_1}


@dataclass(frozen=True)
class Strided(_Wrapped):
    """q, k and v are views taken inside the function, as torch gives a tangent its primal's
    strides. The reference takes the same views."""

    views: tuple[tuple[str, int], ...]  # a name in _VIEWS and an axis, for each of q, k and v

    def bind(self, module, **overrides):
        function, tensors = self.case.bind(module, **overrides)

        def viewed(q, k, v, *rest):
            pairs = zip((q, k, v), self.views, strict=True)
            return function(*(_VIEWS[name](t, axis) for t, (name, axis) in pairs), *rest)

        return viewed, tensors


@dataclass(frozen=True)
class Scaled(_Wrapped):
    """q and k are small integers times a power of two, so every score is exact however large.

    The function's arguments move the scores by about 1, and its output is in units of v. Results
    are then of order 1 at any magnitude, and the ordinary tolerances apply.
    """

    exponents: tuple[int, int, int]  # of q, k and v

    def bind(self, module, **overrides):
        function, (q, k, v) = self.case.bind(module, softmax_scale=0.25, **overrides)
        of_q, of_k, of_v = (2.0**exponent for exponent in self.exponents)
        q, k = q.round().clamp(-2, 2) * of_q, k.round().clamp(-2, 2) * of_k
        q_unit, k_unit = min(1 / of_k, max(of_q, 1)), min(1 / of_q, max(of_k, 1))

        def in_units(q_move, k_move, v):
            out, *lse = function(q + q_move * q_unit, k + k_move * k_unit, v * of_v)
            return out / of_v, *lse

        return in_units, (torch.zeros_like(q), torch.zeros_like(k), v)


@dataclass(frozen=True)
class Poisoned(_Wrapped):
    """One element of q, k or v is NaN or infinite."""

    value: float
    tensor: int  # 0, 1 or 2 for q, k or v
    place: int  # a flat index, modulo the size


def _unpacked(**options):
    """Cases with q, k and v apart. Half of them have no length that fills a SIMD register."""
    short = options | {"max_length": SIMD_WIDTH - 1}
    return st.one_of(cases(**short), cases(**options)).map(lambda case: replace(case, packing=""))


@cache
def _views(packed):
    tokens_and_heads = (-3, -2) if packed else (-4, -3, -2)
    view = st.one_of(
        st.tuples(st.just("overlapping"), among(*tokens_and_heads)),
        st.tuples(st.just("expanded"), st.sampled_from((*tokens_and_heads, -1))),
        st.tuples(st.just("size 1"), st.sampled_from((0, 1, 2))),
    )
    return st.tuples(view, view, view)


@st.composite
def _strided(draw, unpacked):
    case = replace(draw(unpacked), strides="contiguous")
    return Strided(case, draw(_views(case.packed)))


def strided_cases(**options):
    return _strided(_unpacked(**options))


@st.composite
def _scaled(draw, unpacked, largest_score_exponent):
    case = draw(unpacked)
    # Plain torch, which sets the tolerance of the half types, must not overflow or underflow.
    most = 4 if case.dtype is torch.float16 else 30
    size = draw(among(most, most // 3, most // 2))
    huge = min(size, largest_score_exponent // 2)
    of_q, of_k = draw(among((huge, huge), (size, -size), (-size, size), (-size, -size)))
    return Scaled(case, (of_q, of_k, draw(among(0, size, -size))))


def scaled_cases(*, features, largest_score_exponent=64, **options):
    return _scaled(_unpacked(features=set(features) - _INEXACT, **options), largest_score_exponent)


@st.composite
def _poisoned(draw, unpacked):
    case = draw(unpacked)
    value = draw(among(torch.nan, torch.nan, torch.inf, -torch.inf))
    return Poisoned(case, value, draw(between(0, 2)), draw(between(0, 2**16)))


def poisoned_cases(*, features, **options):
    return _poisoned(_unpacked(features=set(features) - {"learnable", "tensor_scale"}, **options))


def check_poisoned(poisoned, derivative, backend=None):
    """Whether 0 * NaN is ever computed for a hidden pair is up to each back end. So require:

    - Every finite result is right. It is the reference's, or where that is NaN, it is the result
      without the poison. Divergence therefore always shows.
    - Other batch rows and other kv heads stay finite.
    """
    case = poisoned.case
    function, clean = case.bind(fa)
    reference, _ = case.bind(fa.reference, dropout_mask=case.dropout_mask("tiled"))
    target = clean[poisoned.tensor]
    if target.numel() == 0:
        return
    index = torch.unravel_index(torch.tensor(poisoned.place % target.numel()), target.shape)
    dirty, flooded = [t.clone() for t in clean], [t.clone() for t in clean]
    dirty[poisoned.tensor][index] = poisoned.value
    kv_head = int(index[-2]) * case.kv_heads // target.shape[-2]
    for tensor in flooded[:3]:
        rows = tensor if case.packed else tensor[index[0]]
        rows.unflatten(-2, (case.kv_heads, -1))[..., kv_head, :, :] = torch.nan

    def of_reference(tensors, dtype=torch.float64):
        return derivative(reference, tuple(t.to(dtype or t.dtype) for t in tensors))

    with fa.use_backend(backend):
        actual = derivative(function, tuple(dirty))
    half = case.dtype.itemsize == 2
    exact = [of_reference(tensors) for tensors in (dirty, clean, flooded)]
    plain = [of_reference(tensors, None) for tensors in (dirty, clean)] if half else exact[:2]
    for ours, with_poison, without, reach, *rounded in zip(actual, *exact, *plain, strict=True):
        assert ours[reach.isfinite()].isfinite().all(), "reached another batch row or head"
        known = ~with_poison.isnan()
        judged = ours.isfinite()
        if derivative is not outputs and math.isinf(poisoned.value):
            judged &= known  # an infinite key may just lose its weight, which changes the others
        expected = torch.where(known, with_poison, without)[judged]
        rounded = torch.where(known & ~rounded[0].isnan(), *rounded)[judged] if half else None
        factor = 2 if derivative is outputs else 3
        assert_accurate(ours[judged], expected, rounded, factor, precision=case.dtype)


KINDS = {
    "strides": (strided_cases, check),
    "magnitudes": (scaled_cases, check),
    "NaN and inf": (poisoned_cases, check_poisoned),
}


def explore_awkward(kind, derivative, backend, examples, **options):
    """Run one kind's property. The options are those of its strategy."""
    strategy, verify = KINDS[kind]

    @settings(max_examples=round(examples * settings().max_examples / 100))
    @given(strategy(**options))
    def holds(case):
        verify(case, derivative, backend)

    holds()
