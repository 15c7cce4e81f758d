"""Under forward mode, a pass and its tangent take one sweep, and nothing else can tell."""

import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._backends import native_cpu
from flash_attn_func._core import fusion

from ..support.compare import curvatures, func_gradients, gradients, probes, tangents
from ..support.tools import assert_like_reference, qkv, randn


@pytest.fixture
def sweeps(monkeypatch):
    """The kernel's launches. A plus marks one that also gives term 0."""
    log, launch = [], native_cpu.launch_pass

    def logged(kernel, program, problem):
        log.append(problem.kind + "+" * len(problem.earlier_terms))
        return launch(kernel, program, problem)

    monkeypatch.setattr(native_cpu, "launch_pass", logged)
    return log


def attention(module, **options):
    return partial(module.flash_attn_func, causal=True, return_lse=True, **options)


def jvp(function, tensors):
    return sum(func.jvp(function, tensors, probes(tensors, 2)), ())


def hvp(function, tensors):
    return jvp(lambda *x: func_gradients(function, x), tensors)


def dual_step(function, tensors):
    with forward_ad.dual_level():
        leaves = [x.detach().requires_grad_() for x in tensors]
        duals = list(map(forward_ad.make_dual, leaves, probes(tensors, 2)))
        loss = sum(x.sin().sum() for x in function(*duals))
        return [tuple(forward_ad.unpack_dual(x)) for x in torch.autograd.grad(loss, duals)]


def jvp_of_vmap(function, tensors):
    return jvp(func.vmap(function), tuple(torch.stack([x, x.cos()]) for x in tensors))


def directions(function, tensors):
    def along(*direction):
        return func.jvp(function, tensors, direction)[1]

    return func.vmap(along)(*(torch.stack([x, x.cos()]) for x in tensors))


@pytest.mark.parametrize(
    ("derivative", "expected"),
    [
        (jvp, ["tangent+"]),
        (hvp, ["tangent+", "curvature+"]),
        (dual_step, ["tangent+", "curvature+"]),
        (jvp_of_vmap, ["tangent+"]),
        (directions, ["forward", "tangent"]),  # which share one forward pass
    ],
)
def test_the_sweeps(derivative, expected, sweeps):
    tensors = qkv(70)
    assert_like_reference(lambda module: derivative(attention(module), tensors))
    assert sweeps == expected


@pytest.mark.parametrize("outer", [gradients, func_gradients, tangents, curvatures, directions])
@pytest.mark.parametrize("inner", [jvp, hvp])
def test_under_another_transform(inner, outer):
    def compute(module):
        def moving(*x):  # the direction moves with the point
            function = attention(module)
            return inner(lambda *y: function(*map(torch.mul, x, y)), tuple(map(torch.cos, x)))

        return outer(moving, tensors)

    tensors = qkv(5, 7)
    assert_like_reference(compute)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.3, "softcap": 2.0}])
def test_out_has_the_bits_of_a_plain_call(options, dtype):
    def seeded(*tensors):
        torch.manual_seed(0)
        return attention(fa, **options)(*tensors)

    tensors = qkv(150, dim=16, dtype=dtype)
    assert_close(jvp(seeded, tensors)[:2], seeded(*tensors), atol=0, rtol=0)


def test_what_the_kernel_cannot_fuse_takes_two_sweeps(sweeps):
    tensors = (*qkv(), randn(6, 6))

    def compute(module):
        return hvp(lambda q, k, v, mask: attention(module, attn_mask=mask)(q, k, v), tensors)

    with fa.use_backend("native_cpu"):
        assert_like_reference(compute)
    assert sweeps == ["tangent+", "backward", "curvature"]


@pytest.mark.parametrize("derivative", [jvp, hvp, dual_step])
def test_a_wrong_guess_costs_only_time(derivative):
    def wrong(tensors):
        found = foresee(tensors)
        return found and [None if x is None else x + 1 for x in found]

    foresee, tensors = fusion.coming_tangents, qkv()
    with mock.patch.object(fusion, "coming_tangents", wrong):
        assert_like_reference(lambda module: derivative(attention(module), tensors))


@pytest.mark.parametrize("inner", [jvp, hvp])
def test_a_graph_of_it_keeps_every_derivative(inner):
    tensors = qkv()
    graph = make_fx(lambda *x: inner(attention(fa), x))(*probes(tensors, 5))
    expected = gradients(lambda *x: inner(attention(fa.reference), x), tensors)
    assert_close(gradients(graph, tensors), expected)


def test_in_a_graph_out_does_not_depend_on_the_tangent():
    def along(direction):
        return func.jvp(lambda x: fa.flash_attn_func(x, k, v), (q,), (direction,))

    q, k, v = qkv()
    graph = make_fx(along)(q.cos())
    assert not graph(q.sin().requires_grad_())[0].requires_grad
    out, _ = func.vmap(graph, out_dims=(None, 0))(torch.stack([q.sin(), q.cos()]))
    assert_close(out, fa.flash_attn_func(q, k, v))


def test_linearize_does_not_repeat_the_forward_pass(sweeps):
    q, k, v = qkv()
    _, along = func.linearize(lambda x: fa.flash_attn_func(x, k, v).sin(), q)
    along(q.cos())
    sweeps.clear()
    along(q.sin())
    assert sweeps == ["tangent"]


@pytest.mark.skipif(
    not hasattr(torch.compiler, "is_exporting"), reason="torch cannot tell compiling from exporting"
)
@pytest.mark.parametrize(
    ("is_hvp", "kept", "expected"),
    [
        (False, slice(None), ["tangent+"]),
        (True, slice(None), ["tangent+", "backward", "curvature"]),
        (True, 1, ["tangent+", "curvature"]),
    ],
)
def test_the_sweeps_of_a_compiled_graph(is_hvp, kept, expected, sweeps):
    def moving(function, *tensors):
        inner = func.grad(lambda *x: function(*x)[0].sin().sum()) if is_hvp else function
        return func.jvp(inner, tensors, tuple(x.cos() for x in tensors))[kept]

    tensors = qkv(70)
    compiled = torch.compile(moving, backend="aot_eager", fullgraph=True)
    results = compiled(lambda *x: fa.flash_attn_func(*x, return_lse=True), *tensors)
    assert sweeps == expected
    assert_close(results, moving(partial(fa.reference.flash_attn_func, return_lse=True), *tensors))


def test_the_graph_of_out_keeps_no_tangent():
    q, k, v = qkv(requires_grad=True)
    with forward_ad.dual_level():
        out = fa.flash_attn_func(forward_ad.make_dual(q, q.detach().cos()), k, v)
        tangent = weakref.ref(forward_ad.unpack_dual(out).tangent)
    gc.collect()
    assert out.grad_fn is not None
    assert tangent() is None
