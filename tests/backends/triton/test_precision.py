"""Derivatives at any size of score, and after a forward pass of another precision."""

import sys
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func._backends import selection

from ...support.compare import curvatures, gradients, tangents
from ...support.large_scores import SCALE, relative_errors, tied
from ...support.probing import tf32
from .terms import separate_curvatures, separate_tangents
from .test_kernels import attention, small

DERIVATIVES = {
    f.__name__: f for f in (gradients, tangents, curvatures, separate_tangents, separate_curvatures)
}
every_derivative = pytest.mark.parametrize("derivative", DERIVATIVES)
reference = partial(fa.reference.flash_attn_func, return_lse=True)


@contextmanager
def after_forward_on(name):
    def candidates(problem):
        is_forward = problem.kind == "forward"
        return (problem.options.backend or (name if is_forward else "triton"), "tiled")

    with mock.patch.object(selection, "candidates", candidates):
        yield


@pytest.mark.parametrize(
    ("derivative", "size", "options"),
    [
        ("gradients", 1e5, {"causal": True}),
        ("gradients", -1e7, {"softmax_scale": -SCALE, "causal": True}),
        ("tangents", 1e7, {"attn_mask": torch.arange(50) < 45}),
        ("tangents", -1e9, {}),
        ("curvatures", 1e9, {"attn_mask": torch.arange(50) < 45}),
        ("separate_tangents", 1e7, {"attn_mask": torch.arange(50) < 45}),
        ("separate_tangents", -1e9, {}),
        ("separate_curvatures", 1e9, {"attn_mask": torch.arange(50) < 45}),
    ],
)
def test_huge_scores(device, derivative, size, options):
    options = {n: x.to(device) if torch.is_tensor(x) else x for n, x in options.items()}
    ours, tensors = tied(size, torch.float32, device, **options)
    exact, _ = tied(size, torch.float32, device, fa.reference, **options)
    with after_forward_on("tiled"):
        assert relative_errors(DERIVATIVES[derivative], ours, exact, tensors).max() < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_huge_tangents_of_huge_scores_cancel(device, dtype):
    """Each row has one key that counts, so the tangent of out is that of a value."""
    q, k, v = small(device, dtype=dtype, dim=32)
    tensors = 1.2e4 * q, 1.2e4 * k, v
    ours, exact = attention("triton", softmax_scale=3.3), partial(reference, softmax_scale=3.3)
    for derivative in (tangents, separate_tangents):
        assert relative_errors(derivative, ours, exact, tensors)[0] < 1e-6


@pytest.mark.parametrize("options", [{}, {"softcap": 1e10}, {"alibi_slopes": [0.37, 0.11]}])
def test_both_sweeps_round_inexact_huge_scores_alike(device, options):
    """Otherwise a row's one key that counts would get a weight of e^64 in the sweep by key."""
    q, k, v = small(device, dim=16)
    options = {n: torch.tensor(x).to(device) if type(x) is list else x for n, x in options.items()}
    functions = attention("triton", **options), partial(reference, **options)
    in_values = (_in_values(f, (2e4 * q, 2e4 * k)) for f in functions)
    assert relative_errors(gradients, *in_values, (v,)).max() < 1e-6


def with_one_huge_query(device):
    q, k, v = small(device, heads=1, dim=16)
    q[0, 5] *= 1e7
    return q, k, v


@every_derivative
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_one_huge_query_adds_no_noise_to_the_keys(device, derivative, dropout_p):
    def out_on(name):
        def out(*tensors):
            torch.manual_seed(0)
            return attention(name, dropout_p=dropout_p)(*tensors)[:1]

        return out

    functions, tensors = map(out_on, ("triton", "tiled")), with_one_huge_query(device)
    assert relative_errors(DERIVATIVES[derivative], *functions, tensors).max() < 1e-5


def with_a_common_part(device):
    """Scores near 100, to which TF32's rounding adds an error that all keys share."""
    q, k, v = (x.bfloat16().float() for x in small(device, heads=1, dim=16))
    q[..., 0], k[..., 0] = 399.9, 1.0009
    return q, k, v


def _in_values(function, tensors):
    return lambda v: function(*(x.to(v.dtype) for x in tensors[:2]), v)[:1]


@every_derivative
def test_tf32_derivatives_after_an_exact_forward_pass(device, derivative):
    tensors = with_a_common_part(device)
    functions = (_in_values(f, tensors) for f in (attention(None), reference))
    with tf32(), after_forward_on("aten_cpu" if device == "cpu" else "aten_efficient"):
        assert relative_errors(DERIVATIVES[derivative], *functions, tensors[2:]).max() < 3e-3


def test_exact_gradients_after_a_tf32_forward_pass(device):
    def ours(*tensors):
        with tf32():
            return attention("triton")(*tensors)

    assert relative_errors(gradients, ours, reference, with_a_common_part(device)).max() < 1e-4


def test_a_tangent_after_an_approximate_tanh(device):
    """flash-attn's is good to 2^-11, which a cap of 50 makes 2% in a weight."""
    q, k, v = small(device, heads=1, dtype=torch.float16)
    tiled = selection.load("tiled")

    def approximate(problem, run=tiled.run):
        return run(problem.with_options(softcap=50 * (1 + 2**-11)))

    ours, exact = attention(None, softcap=50.0), partial(reference, softcap=50.0)
    functions = (_in_values(f, (8 * q, 8 * k)) for f in (ours, exact))
    with (
        after_forward_on("tiled"),
        mock.patch.object(tiled, "run", approximate),
        mock.patch.dict(sys.modules, flash_attn_2_cuda=mock.Mock()),
    ):
        assert relative_errors(separate_tangents, *functions, (v,)).max() < 2e-3
