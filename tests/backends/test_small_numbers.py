"""No weight is dropped that plain torch keeps in the same dtype."""

import math

import pytest
import torch
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa

from ..support.compare import curvatures, func_gradients, gradients, outputs, tangents
from ..support.tools import qkv, randn

pytestmark = pytest.mark.usefixtures("on_each_cpu_path")
with_a_tiny_number = pytest.mark.parametrize(
    ("dtype", "tiny"), [(torch.float32, 1e-30), (torch.float32, 1e-36), (torch.float64, 1e-300)]
)


def assert_near(actual, expected):
    """Each result, relative to its largest element, however small that is."""
    for ours, exact in zip(actual, expected, strict=True):
        size = float(exact.abs().max())
        assert size > 0
        assert_close(ours.double() / size, exact / size, atol=3e-5, rtol=0)


def assert_derivatives_near(make, tensors, derivatives):
    for derivative in derivatives:
        exact = derivative(make(fa.reference), tuple(t.double() for t in tensors))
        assert_near(derivative(make(fa), tensors), exact)


@with_a_tiny_number
@pytest.mark.parametrize("through", ["attn_mask", "score_mod", "sinks", "merge_attention"])
def test_a_closed_gate_keeps_its_derivatives(through, dtype, tiny):
    q, k, v = qkv(20, batch=1, dtype=dtype)

    def make(module):
        def attend(gate):
            tensors, bias = [t.to(gate.dtype) for t in (q, k, v)], (gate + tiny).log()
            if through == "sinks":
                return (module.flash_attn_func(*tensors, sinks=bias[:, 0]),)
            each = torch.cat([bias, bias.new_zeros(4, 19)], 1)
            if through == "attn_mask" or module is fa.reference:
                return (module.flash_attn_func(*tensors, attn_mask=each[:, None]),)
            if through == "score_mod":
                return (
                    fa.flash_attn_func(*tensors, score_mod=lambda s, b, h, i, j: s + each[h, j]),
                )
            first, rest = (
                fa.flash_attn_func(q, k[:, keys], v[:, keys], return_lse=True)
                for keys in (slice(1), slice(1, None))
            )
            return fa.merge_attention([first[0], rest[0]], [first[1] + bias, rest[1]])[:1]

        return attend

    assert_derivatives_near(make, (torch.zeros(4, 1, dtype=dtype),), (gradients, tangents))


@with_a_tiny_number
def test_a_closed_sink_keeps_its_derivatives_in_the_weights(dtype, tiny):
    q, k, _ = qkv(20, batch=1, dtype=dtype)

    def make(module):
        def weights(gate):
            sinks = (gate + tiny).log()
            if module is fa:
                return (fa.attention_weights(q, k, sinks=sinks),)
            one_hot = torch.eye(20).to(gate)[None, :, None].expand(1, 20, 2, 20)
            out = module.flash_attn_func(q.to(gate), k.to(gate), one_hot, sinks=sinks)
            return (out.transpose(1, 2),)

        return weights

    assert_derivatives_near(make, (torch.zeros(4, dtype=dtype),), (gradients, tangents))


@pytest.mark.parametrize(("dtype", "lowest"), [(torch.float32, -110), (torch.float64, -750)])
def test_weights_go_down_to_the_smallest_subnormal_number(dtype, lowest):
    scores, info = torch.linspace(0, lowest, 300, dtype=dtype), torch.finfo(dtype)
    q = torch.ones(1, 1, 1, 1, dtype=dtype)
    weights = fa.attention_weights(q, scores.view(1, -1, 1, 1), softmax_scale=1.0).flatten()
    assert_close(weights, scores.softmax(0), atol=info.tiny * info.eps, rtol=-lowest * info.eps)


@pytest.mark.parametrize("derivative", [outputs, gradients, tangents, curvatures])
def test_a_tiny_weight_on_a_huge_value(derivative):
    q, k, v = qkv(5, 20, batch=1, dtype=torch.float32)
    bias, size = torch.zeros(20), torch.ones(20, 1, 1)
    bias[0], size[0] = -75, math.exp(75)

    def make(module):
        return lambda q, k, v: (module.flash_attn_func(q, k, v * size, attn_mask=bias),)

    assert_derivatives_near(make, (q, k, v), [derivative])


@pytest.mark.parametrize("size", [1e-30, 1e17, 1e19, 1e21, 1e33])
@pytest.mark.parametrize("wanted", range(6))
def test_gradients_scale_with_their_cotangents(wanted, size):
    """Each alone, with k shared by the batch rows, so that its gradient is a sum."""
    q, k, v = qkv(20, dim=16, dtype=torch.float32)
    tensors = [q, k[0], v, *(randn(*x, dtype=torch.float32) for x in ((20, 20), (20, 1), (4,)))]

    def make(module, size):
        def attend(x):
            q, k, v, pairs, rows, slopes = (
                x if i == wanted else t.to(x.dtype) for i, t in enumerate(tensors)
            )
            options = {"attn_mask": rows if wanted == 4 else pairs, "alibi_slopes": slopes / 9}

            def one(q, v):
                return module.flash_attn_func(q[None], k[None], v[None], return_lse=True, **options)

            return tuple(result * size for result in func.vmap(one)(q, v))

        return attend

    (exact,) = func_gradients(make(fa.reference, 1.0), (tensors[wanted].double(),))
    assert_near(func_gradients(make(fa, size), (tensors[wanted],)), [exact * size])


@pytest.mark.parametrize("size", [1e19, 1e33])
def test_huge_values_and_tangents_do_not_overflow(size):
    def make(module):
        def attend(q, k, v):
            moving = q.detach() + (q - q.detach()) * size
            first = module.flash_attn_func(moving, k, v, return_lse=True)
            return *first, module.flash_attn_func(q, k, v * size)

        return attend

    assert_derivatives_near(make, qkv(20, dtype=torch.float32), (outputs, tangents))


def test_a_tiny_scale_keeps_the_gradient_in_q():
    q, k, v = qkv(20, dtype=torch.float32)

    def make(module):
        return lambda q: (module.flash_attn_func(q, k.to(q) * 1e15, v.to(q), softmax_scale=1e-30),)

    assert_derivatives_near(make, (q * 1e15,), [gradients])


@pytest.mark.filterwarnings("error:.*was resized")
def test_sinks_mapped_over_a_jvp_draw_no_warning():
    (q, k, v), sinks = qkv(), randn(3, 4)

    def tangent(module, sinks):
        def attend(q):
            return module.flash_attn_func(q, k, v, sinks=sinks, return_lse=True)

        return func.jvp(attend, (q,), (q,))[1]

    ours, exact = (func.vmap(tangent, (None, 0))(m, sinks) for m in (fa, fa.reference))
    assert_close(ours, exact)
