"""The whole stack on a GPU, with whichever back ends it chooses."""

import pytest
import torch
from hypothesis import given, settings
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa

from ..support.cases import cases, offsets_of
from ..support.compare import check, curvatures, gradients, outputs
from ..support.probing import assert_all_passed, probing
from ..support.tools import qkv, randn

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*tiled engine")]


@pytest.mark.parametrize("derivative", [outputs, gradients, curvatures])
@settings(max_examples=settings().max_examples // 4)
@given(case=cases(device="cuda", dtypes=(torch.float64, torch.bfloat16)))
def test_tiled(derivative, case):
    check(case, derivative, "tiled")


def test_small_arguments_on_another_device():
    tensors, offsets, slopes = qkv(8, batch=None), offsets_of([3, 5]), randn(4)
    arguments = offsets, offsets, 5, 5
    expected = fa.reference.flash_attn_varlen_func(*tensors, *arguments, alibi_slopes=slopes)
    out = fa.flash_attn_varlen_func(*(t.cuda() for t in tensors), *arguments, alibi_slopes=slopes)
    assert_close(out.cpu(), expected)


def test_a_compiled_hvp_equals_eager():
    x = randn(2, 200, 3, 4, 64, dtype=torch.float32, device="cuda")

    def loss(x):
        return fa.flash_attn_qkvpacked_func(x, causal=True).square().sum()

    def hvp(x):
        return func.jvp(func.grad(loss), (x,), (x,))[1]

    assert_close(torch.compile(hvp, fullgraph=True)(x), hvp(x), atol=1e-4, rtol=1e-4)


def halves():
    return qkv(300, dim=64, dtype=torch.bfloat16, device="cuda", requires_grad=True)


@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
def test_the_probe_leaves_the_generator_alone_and_may_wait(dropout_p):
    def step():
        torch.manual_seed(1)
        out = fa.flash_attn_func(*tensors, dropout_p, causal=True)
        torch.autograd.grad(out, tensors, out)
        return out, torch.cuda.get_rng_state()

    tensors = halves()
    unprobed = step()
    with probing():
        torch.cuda.set_sync_debug_mode("error")
        try:
            probed = step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_all_passed()
    assert_close(probed, unprobed, atol=0, rtol=0)


def test_graph_capture_runs_no_probe():
    def captured():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = fa.flash_attn_func(*tensors)
        graph.replay()
        return out.clone()

    tensors = [x.detach() for x in halves()]
    with fa.use_backend("tiled"):
        tiled = fa.flash_attn_func(*tensors)
    with probing() as caught:
        assert_close(captured(), tiled)
        assert "before capturing" in str(caught[0].message)
        fused = fa.flash_attn_func(*tensors)
        assert_close(captured(), fused, atol=0, rtol=0)
        assert_all_passed()
