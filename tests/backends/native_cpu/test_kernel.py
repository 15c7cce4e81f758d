"""The kernel's arithmetic, at each vector width."""

import ctypes.util
import math
import platform
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._backends import native_cpu

from ...support.cases import cases
from ...support.compare import assert_accurate, check, gradients, outputs
from ...support.tools import assert_like_reference, qkv, randn
from .passes import PASSES, every_pass

pytestmark = pytest.mark.usefixtures("at_each_width", "on_native_cpu")

HALF_TYPES = torch.bfloat16, torch.float16
WIDE_TYPES = torch.float64, torch.float32
FEWER = settings(max_examples=settings().max_examples // 4)


def attention(module, **options):
    return partial(module.flash_attn_func, return_lse=True, **options)


@pytest.mark.parametrize("derivative", PASSES[:4])
@FEWER
@given(case=cases(dtypes=WIDE_TYPES + HALF_TYPES, dims=(1, 8, 16, 19, 48, 80)))
def test_first_and_second_derivatives(derivative, case):
    check(case, derivative, "native_cpu")


@pytest.mark.parametrize("derivative", PASSES[4:])
@FEWER
@given(case=cases(dtypes=WIDE_TYPES, max_length=140, dims=(1, 16, 19), max_batch=2))
def test_two_directions_of_forward_mode(derivative, case):
    check(case, derivative, "native_cpu")


@pytest.mark.parametrize("dtype", WIDE_TYPES)
@pytest.mark.parametrize("dim", [32, 100, 128, 200])
def test_wide_heads(dim, dtype):
    tensors = qkv(107, 130, batch=1, heads=2, kv_heads=1, dim=dim, dtype=dtype)
    for derivative in PASSES[:4]:
        exact = derivative(attention(fa.reference), tuple(t.double() for t in tensors))
        for pair in zip(derivative(attention(fa), tensors), exact, strict=True):
            assert_accurate(*pair)


def every_number(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_half_types_round_as_torch_does(dtype):
    """Equal weights on two keys give the mean: of each number with itself, its neighbour, which is
    a tie, and a random other."""
    first = every_number(dtype)
    for second in (first, first.roll(1), first[torch.randperm(len(first))]):
        v = torch.stack([first, second]).view(2, -1, 1, 32).transpose(0, 1)
        out = fa.flash_attn_func(torch.zeros_like(v[:, :1]), torch.zeros_like(v), v)
        expected = ((first.float() + second.float()) / 2).to(dtype)
        assert_close(out.flatten(), expected, atol=0, rtol=0, equal_nan=True)


def test_a_float16_gradient_overflows_to_infinity():
    q, k, v = qkv(2, 1, batch=1, heads=1, kv_heads=1, dtype=torch.float16, requires_grad=True)
    cotangent = torch.tensor([[65504, 65504, -6e4, 1], [15, 16, -6e4, 1]]).half().view(q.shape)
    (dv,) = torch.autograd.grad(fa.flash_attn_func(q, k, v), v, cotangent)
    assert dv.flatten().tolist() == [65504, torch.inf, -torch.inf, 2]


@pytest.mark.parametrize("dtype", WIDE_TYPES)
def test_exp_is_as_accurate_as_its_argument(dtype):
    x = torch.linspace(-60, 0, 5000, dtype=dtype)
    keys = torch.tensor([0, 1], dtype=dtype).view(1, 2, 1, 1)
    weights = fa.flash_attn_func(x.view(1, -1, 1, 1), keys, keys, softmax_scale=1.0).flatten()
    error = (weights / x.double().sigmoid() - 1).abs()
    assert (error <= torch.finfo(dtype).eps * (4 + x.abs())).all()


@pytest.mark.parametrize("dtype", WIDE_TYPES)
def test_tanh_keeps_its_relative_accuracy_near_zero(dtype):
    x = torch.logspace(-20, 3, 5000, dtype=dtype) * torch.tensor([1, -1]).repeat(2500)
    key = torch.ones(1, 1, 1, 1, dtype=dtype)
    _, lse = attention(fa, softmax_scale=1.0, softcap=1.0)(x.view(1, -1, 1, 1), key, key)
    assert_close(
        lse.flatten(), x.double().tanh().to(dtype), atol=0, rtol=4 * torch.finfo(dtype).eps
    )


def test_huge_scores():
    """Each row attends to one key, and its derivatives must not show the scores' rounding."""
    q, k, v = qkv(70, batch=1, dim=80, dtype=torch.float32)
    tensors = 1e3 * q, 1e3 * k, v

    def results(module, tensors):
        return every_pass(lambda *t: (module.flash_attn_func(*t, causal=True),), tensors)

    exact = results(fa.reference, [t.double() for t in tensors])
    for ours, expected in zip(results(fa, tensors), exact, strict=True):
        for pair in zip(ours, expected, strict=True):
            assert_accurate(*pair)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e9])
def test_rows_masked_throughout_with_a_finite_value(fill):
    """The scores vanish in rounding, so those rows attend uniformly, as in plain float32 torch."""
    mask = torch.zeros(70, 70)
    mask[::3] = fill
    tensors = qkv(70, batch=1, dtype=torch.float32)
    assert_like_reference(
        lambda m: every_pass(lambda *t: (m.flash_attn_func(*t, attn_mask=mask),), tensors),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_rounded_output_costs_the_derivatives_nothing(dtype, monkeypatch):
    """With a large part common to all values, out has lost most of what dq and dk depend on."""
    monkeypatch.setattr(native_cpu, "has_bfloat16_dot_products", lambda: False)  # tested apart
    q, k, v = qkv(40, dim=16, dtype=dtype)
    tensors = q, k, v + 100
    for derivative in PASSES[1:4]:
        exact = derivative(attention(fa.reference), tuple(t.double() for t in tensors))
        for ours, expected in zip(derivative(attention(fa), tensors), exact, strict=True):
            assert (ours - expected).abs().max() <= torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("hider", ["bool", "float", "segments"])
def test_what_takes_no_part_spreads_nothing(hider, poison):
    queries, keys = torch.rand(110) < 0.7, torch.rand(200) < 0.7
    keys[60:135] = False
    visible = queries[:, None] & keys
    options = {"softcap": 5.0, "dropout_p": 0.2, "causal": True} | {
        "bool": {"attn_mask": visible},
        "float": {"attn_mask": torch.zeros(()).where(visible, -torch.inf)},
        "segments": {"q_segment_ids": queries.long() - 1, "kv_segment_ids": keys.long() - 1},
    }[hider]

    def attend(*tensors):
        torch.manual_seed(0)
        return attention(fa, **options)(*tensors)

    q, k, v = qkv(110, 200, batch=1)
    expected = every_pass(attend, (q, k, v))
    q[:, ~queries] = k[:, ~keys] = v[:, ~keys] = poison
    assert_close(every_pass(attend, (q, k, v)), expected)


def test_nan_in_the_cotangents_of_a_row_without_a_key():
    tensors = qkv(9, 4, requires_grad=True)
    slopes = randn(4, requires_grad=True)
    results = attention(fa, causal=True, alibi_slopes=slopes)(*tensors)
    d_out, d_lse = (torch.randn_like(t) for t in results)
    pull_back = partial(torch.autograd.grad, results, (*tensors, slopes), retain_graph=True)
    expected = pull_back((d_out, d_lse))
    d_out[:, :5] = d_lse[..., :5] = torch.nan
    assert_close(pull_back((d_out, d_lse)), expected, atol=0, rtol=0)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 2.0}])
@pytest.mark.parametrize("length", [1, 3, 17, 70])
def test_a_nan_query_shows_in_its_own_row_of_every_pass(length, options):
    q, k, v = qkv(length, batch=1, dtype=torch.float32)
    q[0, 0, 1, 2] = torch.nan
    for first, *_ in every_pass(attention(fa, **options), (q, k, v)):
        assert first[0, 0, 1].isnan().all()
        assert first.isnan().sum() == first.shape[-1]


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (300, 20)}])
def test_more_keys_than_a_thread_keeps(options):
    tensors = qkv(130, 5000, batch=1, heads=2, kv_heads=1, dim=128)
    for derivative in (outputs, gradients):
        expected = derivative(attention(fa.reference, **options), tensors)
        assert_close(derivative(attention(fa, **options), tensors), expected)


@pytest.mark.parametrize("keys", [300, 700, 3000])
def test_key_gradients_summed_in_place_or_in_scratch_memory(keys):
    """The length decides which. The window leaves keys unseen at both ends."""
    tensors = qkv(70, keys, batch=1, heads=2, kv_heads=2, dim=32)
    options = {"window_size": (keys // 2, 9), "q_offset": keys - 150}
    assert_like_reference(lambda module: gradients(attention(module, **options), tensors))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flag's value is x86's")
@pytest.mark.parametrize("dtype", WIDE_TYPES)
def test_tiny_weights_make_no_subnormal_number(dtype, set_threads):
    """Many processors take a hundred times as long over one. Making one raises a flag."""
    libm, underflow = ctypes.CDLL(ctypes.util.find_library("m")), 0x10
    set_threads(1)
    tensors = qkv(200, batch=1, dim=16, dtype=dtype)
    lowest = math.log(torch.finfo(dtype).tiny * torch.finfo(dtype).eps)
    slopes = torch.full((4,), -lowest / 150, dtype=dtype)
    for derivative in PASSES[:4]:
        for _ in range(2):  # the first builds
            libm.feclearexcept(underflow)
            derivative(attention(fa, alibi_slopes=slopes), tensors)
        assert not libm.fetestexcept(underflow), derivative
