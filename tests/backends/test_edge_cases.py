"""Inputs that have broken attention libraries, through every pass."""

from functools import partial

import pytest
import torch
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa

from ..support.cases import offsets_of, restride
from ..support.compare import assert_accurate, curvatures, gradients, outputs, probes, tangents
from ..support.tools import assert_like_reference, qkv, randn


@pytest.fixture(autouse=True, params=["native_cpu", "fallbacks", "tiled"])
def _backend(request, nan_allocations):
    if request.param == "fallbacks":
        request.getfixturevalue("without_native_cpu")
    with fa.use_backend(None if request.param == "fallbacks" else request.param):
        yield


def third(function, tensors):
    return tangents(lambda *t: curvatures(function, t), tensors)


def every_pass(function, tensors):
    """Outputs, gradients, tangents, curvatures and third derivatives."""
    passes = outputs, gradients, tangents, curvatures, third
    return [derivative(lambda *t: (function(*t),), tuple(tensors)) for derivative in passes]


def checked(tensors, *args, name="flash_attn_func", **options):
    def compute(module):
        return every_pass(lambda *t: getattr(module, name)(*t, *args, **options), tensors)

    ours = compute(fa)
    assert_close(ours, compute(fa.reference))
    return ours


def checked_packed(tensors, lengths_q, lengths_k, longest=None, **options):
    maxima = longest or max(lengths_q), longest or max(lengths_k)
    offsets = offsets_of(lengths_q), offsets_of(lengths_k)
    return checked(tensors, *offsets, *maxima, name="flash_attn_varlen_func", **options)


def test_causal_with_more_queries_than_keys():
    for results in checked(qkv(5, 2), causal=True):
        assert not results[0][:, :3].any()
        assert results[0][:, 4:].all()


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"length_q": 0, "length_k": 3}, {"length_k": 0}])
@pytest.mark.parametrize("options", [{}, {"causal": True, "dropout_p": 0.5}])
def test_empty_sizes(sizes, options):
    tensors = qkv(**sizes, requires_grad=True)
    out, lse = fa.flash_attn_func(*tensors, return_lse=True, **options)
    assert out.shape == tensors[0].shape
    assert out.requires_grad
    assert (lse == -torch.inf).all()
    for results in every_pass(partial(fa.flash_attn_func, **options), tensors):
        assert not any(result.any() for result in results)


def test_no_query_heads():
    q, k, v = qkv(heads=0)
    assert fa.flash_attn_func(q, k, v).shape == q.shape


@pytest.mark.parametrize("lengths", [((0, 3, 0), (4, 5, 2)), ((4, 5, 2), (0, 3, 0))])
def test_empty_sequences(lengths):
    _, (dq, dk, dv), *_ = checked_packed(qkv(*map(sum, lengths), batch=None), *lengths)
    for gradient in (dk, dv) if lengths[0][0] == 0 else (dq,):
        assert not gradient[:4].any()
        assert not gradient[9:].any()


def test_no_sequences():
    q, k, v = qkv(batch=None)
    assert_close(fa.flash_attn_varlen_func(q, k, v, [0], [0], 4, 4), torch.zeros_like(q))


def test_tokens_past_the_last_offset():
    tensors = qkv(12, batch=None)
    for tensor in tensors:
        tensor[10:] = torch.nan
    attend = partial(fa.flash_attn_varlen_func, max_seqlen_q=6, max_seqlen_k=6)
    attend = partial(attend, cu_seqlens_q=[0, 4, 10], cu_seqlens_k=[0, 4, 10])
    for results in every_pass(attend, tensors):
        for result in results:
            assert not result[10:].any()
            assert result.isfinite().all()


def test_a_large_max_seqlen_changes_nothing():
    checked_packed(qkv(303, batch=None), (3, 300), (3, 300), longest=4096)


IN_USE = torch.arange(128) < 48
SCATTERED = torch.arange(128) % 8 < 3


@pytest.mark.parametrize(
    ("used", "options"),
    [
        (IN_USE, {"attn_mask": IN_USE}),
        (SCATTERED, {"attn_mask": torch.zeros(128).masked_fill(~SCATTERED, -torch.inf)}),
        (IN_USE, {"q_segment_ids": [0], "kv_segment_ids": IN_USE.long() - 1}),
        (SCATTERED, {"q_segment_ids": [0], "kv_segment_ids": SCATTERED.long() - 1}),
        (IN_USE, {"causal": True, "q_offset": 47}),
        (IN_USE, {"causal": True, "q_offset": torch.tensor([47, 47])}),
        (IN_USE.flip(0), {"window_size": (47, 0)}),
    ],
)
def test_nan_in_unused_cache_slots(used, options):
    q, k, v = qkv(1, 128)
    k[:, ~used] = v[:, ~used] = torch.nan
    expected = every_pass(
        lambda q, k, v: fa.reference.flash_attn_func(q, k[:, used], v[:, used]), (q, k, v)
    )
    assert_close(every_pass(partial(fa.flash_attn_func, **options), (q, k, v)), expected)


def test_nan_beyond_each_rows_own_offset():
    q, k, v = qkv(2, 70)
    attend = partial(fa.flash_attn_func, causal=True, q_offset=torch.tensor([10, 60]))
    expected = every_pass(attend, (q, k, v))
    k[0, 12:] = v[0, 12:] = torch.nan
    assert_close(every_pass(attend, (q, k, v)), expected)


@pytest.mark.parametrize("ids", [[0, 0, 1, 1, -1, -1], [0, -1, 1, 0, -1, 1]])
def test_nan_in_padding(ids):
    tensors, attend = qkv(), partial(fa.flash_attn_func, q_segment_ids=ids)
    expected = every_pass(attend, tensors)
    for tensor in tensors:
        tensor[:, torch.tensor(ids) < 0] = torch.nan
    assert_close(every_pass(attend, tensors), expected)


def test_nan_stays_in_its_sequence():
    q, k, v = qkv(8, batch=None)
    v[0] = torch.nan
    out = fa.flash_attn_varlen_func(q, k, v, [0, 4, 8], [0, 4, 8], 4, 4)
    assert out[:4].isnan().all()
    assert out[4:].isfinite().all()


def test_zero_and_negative_scale():
    q, k, v = qkv(kv_heads=4)
    running_mean = v.cumsum(1) / torch.arange(1, 7)[:, None, None]
    assert_close(checked((q, k, v), softmax_scale=0.0, causal=True)[0][0], running_mean)
    checked((q, k, v), softmax_scale=-1.0, causal=True)


def test_window_of_one_key():
    q, k, v = qkv(kv_heads=4)
    assert_close(checked((q, k, v), window_size=(0, 0))[0][0], v)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e9])
def test_a_row_masked_throughout_with_a_finite_value(fill):
    """The scores vanish in rounding, so the row attends uniformly, as in plain float32 torch."""
    mask = torch.zeros(6, 6)
    mask[2] = fill
    tensors = qkv(dtype=torch.float32)

    def compute(module):
        return every_pass(partial(module.flash_attn_func, attn_mask=mask), tensors)[:3]

    assert_like_reference(compute, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("strides", ["heads first", "last stride", "sliced", "expanded"])
def test_strided_cotangents_and_tangents(strides):
    tensors = qkv(20)

    def compute(module):
        def odd(t):
            return t.new_ones(()).expand_as(t) if strides == "expanded" else restride(t, strides)

        attend = partial(module.flash_attn_func, causal=True)
        out, pullback = func.vjp(attend, *tensors)
        directions = tuple(map(odd, probes(tensors, 0)))
        return pullback(odd(probes([out], 0)[0])), func.jvp(attend, tensors, directions)

    assert_like_reference(compute)


def test_a_mask_stored_heads_last():
    checked(qkv(), attn_mask=randn(1, 6, 6, 4).permute(0, 3, 1, 2))


def test_one_tensor_as_q_k_and_v():
    x = randn(2, 6, 2, 4)
    assert_like_reference(lambda m: every_pass(lambda x: m.flash_attn_func(x, x, x), [x]))


def test_batch_65536():
    tensors = qkv(2, batch=65536, heads=1, kv_heads=1, dim=2)
    assert_like_reference(lambda m: gradients(lambda *t: (m.flash_attn_func(*t),), tensors))


def test_80000_sequences():
    tensors, offsets = (
        qkv(160_000, batch=None, heads=1, kv_heads=1, dim=2),
        offsets_of([2] * 80_000),
    )

    def dense(*packed):
        return (fa.reference.flash_attn_func(*(t.view(-1, 2, 1, 2) for t in packed)).flatten(0, 1),)

    ours = gradients(lambda *t: (fa.flash_attn_varlen_func(*t, offsets, offsets, 2, 2),), tensors)
    assert_close(ours, gradients(dense, tensors))


def test_offsets_past_2_to_the_31():
    # Never written, so almost none of this memory is ever mapped.
    storage = torch.UntypedStorage((2**31 + 1024) * 2)
    far = torch.empty(0, dtype=torch.float16).set_(storage, 0, (2, 8, 2, 8), (2**31, 16, 8, 1))
    near = randn(2, 8, 2, 8, dtype=torch.float16)
    far.copy_(near)
    assert torch.equal(fa.flash_attn_func(far, far, far), fa.flash_attn_func(near, near, near))


@pytest.mark.parametrize(("length", "dim"), [(1, 1), (31, 59), (33, 320)])
def test_odd_sizes(length, dim):
    checked(qkv(length, dim=dim), causal=True)


def test_length_4250():
    tensors, tail = qkv(4250, batch=1, heads=1, kv_heads=1, dim=2), slice(-40, None)
    ours = every_pass(lambda *t: fa.flash_attn_func(*t, causal=True)[:, tail], tensors)
    plain = partial(fa.reference.flash_attn_func, causal=True)
    for results in zip(
        ours, every_pass(lambda q, k, v: plain(q[:, tail], k, v), tensors), strict=True
    ):
        for actual, expected in zip(*results, strict=True):
            assert_accurate(actual, expected)


def test_deterministic_backward():
    tensors = qkv(200, dtype=torch.float32, requires_grad=True)
    out = fa.flash_attn_func(*tensors, causal=True, deterministic=True)
    first, *rest = (torch.autograd.grad(out, tensors, out, retain_graph=True) for _ in range(30))
    for again in rest:
        assert_close(again, first, atol=0, rtol=0)
