"""torch.fx records one node for each call, however the function was reached."""

import pickle

import pytest
import torch
from torch import func, fx, nn
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func import flash_attn_func, flash_attn_qkvpacked_func

from ..support.cases import offsets_of
from ..support.tools import randn


class Model(nn.Module):
    def forward(self, x, offsets, mask):
        q, kv, k, v, tokens = x[:, :, 0], x[:, :, 1:], x[:, :, 1], x[:, :, 2], x[0]
        lengths = offsets, offsets, x.shape[1], x.shape[1]
        return (
            flash_attn_func(q, k, v, causal=True, attn_mask=mask, return_lse=True)[0]
            + flash_attn_qkvpacked_func(qkv=x, softmax_scale=x.shape[-1] ** -1.0)
            + fa.flash_attn_kvpacked_func(q, kv, 0.0, None, False, (2, 1))
            + fa.flash_attn_varlen_func(q[0], k[0], v[0], *lengths)
            + fa.flash_attn_varlen_kvpacked_func(q[0], kv[0], *lengths)
            + fa.flash_attn_varlen_qkvpacked_func(tokens, offsets, 6)
        )


def test_one_node_for_each_call():
    targets = [node.target for node in fx.symbolic_trace(Model()).graph.nodes]
    for name in fa.reference.__all__:
        assert targets.count(getattr(fa, name)) == 1


@pytest.mark.parametrize("reloaded", [False, True])
def test_the_traced_module_keeps_every_derivative(reloaded):
    traced = fx.symbolic_trace(Model())
    traced = pickle.loads(pickle.dumps(traced)) if reloaded else traced
    x, offsets, mask = randn(2, 6, 3, 2, 4), offsets_of([2, 4]), randn(6, 6)

    def hessian(module):
        return func.hessian(lambda a: module(x * a[0], offsets, mask * a[1]).sin().sum())

    point = torch.ones(2, dtype=torch.float64)
    assert_close(hessian(traced)(point), hessian(Model())(point))


def test_a_proxy_in_an_option_alone():
    x = randn(2, 6, 3, 2, 4)
    traced = fx.symbolic_trace(lambda mask: fa.flash_attn_qkvpacked_func(x, attn_mask=mask))
    mask = randn(6, 6)
    assert_close(traced(mask), fa.reference.flash_attn_qkvpacked_func(x, attn_mask=mask))
