"""A sum over many keys or queries keeps the terms that lie below its last place."""

import pytest
import torch
from torch import func

import flash_attn_func as fa

from ..support.compare import curvatures, gradients, outputs, tangents
from ..support.tools import qkv

on_each_backend = pytest.mark.parametrize("backend", ["native_cpu", "tiled"])


def assert_within(bound, backend, compute, tensors):
    """`compute` takes a module and the tensors. The bound is relative to each largest element."""
    with fa.use_backend(backend):
        results = compute(fa, tensors)
    expected = compute(fa.reference, tuple(t.double() for t in tensors))
    errors = [
        float((ours - exact).abs().max() / exact.abs().max())
        for ours, exact in zip(results, expected, strict=True)
    ]
    assert max(errors) <= bound, errors


@on_each_backend
@pytest.mark.parametrize("derivative", [outputs, gradients, tangents, curvatures])
@pytest.mark.parametrize("has_hidden_nan", [False, True])
def test_one_dominant_key_among_many(has_hidden_nan, derivative, backend):
    """The others weigh 2^-24 of it each, and 1/64 together."""
    keys = 2**18 + 7
    q, k, v = qkv(2, keys, batch=1, heads=1, kv_heads=1, dtype=torch.float32)
    bias, poison = torch.full((keys,), -13.7), torch.zeros(keys, 1, 1)
    bias[0], bias[5], poison[5] = 3, -torch.inf, torch.nan if has_hidden_nan else 0
    v[:, 0], v[:, 1:] = 2, v[:, 1:] / 9 - 1

    def compute(module, tensors):
        def attend(q, k, v, bias):
            v = v + poison if module is fa else v
            return module.flash_attn_func(q, k / 9, v, attn_mask=bias, return_lse=True)

        return derivative(attend, tensors)

    bound = 2e-5 if derivative is outputs else 2e-4  # a derivative cancels all but that 1/64
    assert_within(bound, backend, compute, (q, k, v, bias))


def _one_dominant_cotangent(out):
    """64 of the others are still below its last place."""
    cotangent = torch.arange(1.0, 1 + out.shape[-1]).to(out).expand_as(out).clone()
    cotangent.view(-1, out.shape[-1])[0] *= 2.0**32
    return cotangent


@on_each_backend
@pytest.mark.parametrize("dim", [4, 16], ids=["in scratch memory", "in place"])
def test_one_dominant_query_among_many(dim, backend):
    q, k, v = qkv(1, 3, batch=1, heads=1, kv_heads=1, dim=dim, dtype=torch.float32)
    q = q.expand(1, 2**18, 1, dim)

    def compute(module, tensors):
        def attend(k, v, bias, slopes):
            options = {"attn_mask": bias, "alibi_slopes": slopes, "q_offset": 0}
            return module.flash_attn_func(q.to(k), k, v, **options)

        out, pull_back = func.vjp(attend, *tensors)
        return pull_back(_one_dominant_cotangent(out))

    assert_within(1.5e-5, backend, compute, (k, v, torch.zeros(3), torch.zeros(1)))


@on_each_backend
def test_one_dominant_sample_among_many_that_share_keys_and_a_bias(backend):
    q, k, v = qkv(2, 3, batch=1, heads=1, kv_heads=1, dim=16, dtype=torch.float32)
    samples, weights = q.expand(2**13, *q.shape), torch.ones(2**13, 1, 1, 1, 1)
    weights[0] = 2.0**26

    def compute(module, tensors):
        def loss(k, v, bias):
            outs = func.vmap(lambda q: module.flash_attn_func(q, k, v, attn_mask=bias))
            return (outs(samples.to(k)).square() * weights).sum()

        return func.grad(loss, (0, 1, 2))(*tensors)

    assert_within(1.5e-5, backend, compute, (k, v, torch.zeros(2, 3)))


def test_an_infinite_value_in_a_long_row_stays_infinite():
    q, k, v = qkv(2, 5000, batch=1, dtype=torch.float32)
    v[:, 3] = torch.inf
    assert fa.flash_attn_func(q, k, v).isposinf().all()
