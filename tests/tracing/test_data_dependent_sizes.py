"""A size that only the data decides, as in `x[keep]`, stays symbolic in one whole graph."""

import pytest
import torch
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func import flash_attn_3_interface as fa3

from ..support.tools import randn

sdpa = fa.scaled_dot_product_attention
CALLS = {
    "sdpa": lambda x: sdpa(x, x, x, is_causal=True),
    "sdpa, mask": lambda x: sdpa(x, x, x, x.sum(-1).unsqueeze(-2)),
    "sdpa, five axes": lambda x: sdpa(*[x[:, None]] * 3, x.sum(-1, keepdim=True)[:, None] > -1),
    "flex": lambda x: fa.flex_attention(x, x, x, lambda s, b, h, i, j: s + (i - j) / 8),
    "flash": lambda x: fa.flash_attn_func(x, x, x, q_segment_ids=(x.sum((2, 3)) > 0).long()),
    "chunks": lambda x: fa3.flash_attn_func(x, x, x, qv=x, attention_chunk=2),
}
KEEPS = torch.tensor([[1, 0, 1, 1], [0, 0, 1, 0], [0, 0, 0, 0]]).bool()


@pytest.fixture(autouse=True)
def _on_tiled():
    """No kernel has to be built for a score function."""
    with fa.use_backend("tiled"):
        yield


class Kept(torch.nn.Module):
    def __init__(self, call, axis):
        super().__init__()
        self.call, self.before = call, (slice(None),) * axis

    def forward(self, x, keep):
        return self.call(x[(*self.before, keep)])


def assert_like_eager(graph, module, keeps):
    x = randn(4, 4, 4, 4).requires_grad_()
    for keep in keeps:
        outs = graph(x, keep), module(x, keep)
        assert_close(*[(out, torch.autograd.grad(out.sin().sum(), x)) for out in outs])


def keeps_for(name, axis):
    """Heads and head dims cannot be empty."""
    return KEEPS if axis in (0, 1 if name in ("flash", "chunks") else 2) else KEEPS[:2]


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", CALLS)
def test_export(name, axis):
    module = Kept(CALLS[name], axis)
    program = torch.export.export(module, (randn(4, 4, 4, 4), KEEPS[0]), strict=False)
    assert_like_eager(program.module(), module, keeps_for(name, axis))


@pytest.mark.parametrize(("name", "axis"), [("sdpa", 0), ("sdpa, mask", 2), ("flex", 2)])
def test_compile(name, axis):
    module = Kept(CALLS[name], axis)
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        graph = torch.compile(module, backend="aot_eager", fullgraph=True)
        assert_like_eager(graph, module, keeps_for(name, axis))


@pytest.mark.parametrize("attend", [sdpa, fa.flash_attn_func])
def test_sizes_that_must_agree_are_checked_when_the_graph_runs(attend):
    class Both(torch.nn.Module):
        def forward(self, x, keep, other):
            return attend(x[keep], x[other], x[other])

    x, keep = randn(4, 2, 2, 4), KEEPS[0]
    graph = torch.export.export(Both(), (x, keep, keep.flip(0)), strict=False).module()
    assert_close(graph(x, keep, keep.flip(0)), Both()(x, keep, keep.flip(0)))
    with pytest.raises(RuntimeError, match="assertion failed"):
        graph(x, keep, torch.tensor([1, 1, 0, 0]).bool())
