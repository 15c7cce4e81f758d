"""FlopCounterMode sees each pass once."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from torch import func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_func as fa
from flash_attn_func._core.operators import OPERATORS, decode

from ..support.cases import cases, offsets_of
from ..support.tools import qkv

FORWARD = 12_582_912
PRODUCT = FORWARD // 2
DEVICES = ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)]


class FlopsByPass(TorchDispatchMode):
    def __init__(self, counter):
        super().__init__()
        self.counter, self.flops = counter, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = self.counter.get_total_flops()
        result = func(*args, **(kwargs or {}))
        if counted := self.counter.get_total_flops() - before:
            self.flops[decode(args).kind if func in OPERATORS else func] += counted
        return result


def count(function, **options):
    with FlopCounterMode(display=False, **options) as counter, FlopsByPass(counter) as by_pass:
        function()
    return by_pass.flops


def inputs(device="cpu", kv_heads=12, **options):
    sizes = {"batch": 1, "heads": 12, "kv_heads": kv_heads, "dim": 64}
    return qkv(64, **sizes, dtype=torch.float32, device=device, **options)


@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 5.0, "dropout_p": 0.1}])
@pytest.mark.parametrize("kv_heads", [12, 4])
@pytest.mark.parametrize("device", DEVICES)
def test_a_training_step(device, kv_heads, options):
    tensors = inputs(device, kv_heads, requires_grad=True)
    counts = count(lambda: fa.flash_attn_func(*tensors, **options).sum().backward())
    assert counts == {"forward": FORWARD, "backward": 2.5 * FORWARD}


@pytest.mark.parametrize("device", DEVICES)
def test_under_transforms(device):
    tensors = inputs(device)
    gradient = func.grad(lambda *t: fa.flash_attn_func(*t).square().sum(), argnums=(0, 1, 2))
    stacked = [torch.stack([t] * 3) for t in tensors]
    products = {"tangent": 6, "curvature": 15}  # each with the pass that it differentiates
    hvp = count(lambda: func.jvp(gradient, tensors, tensors))
    assert hvp == {name: n * PRODUCT for name, n in products.items()}
    directions = count(lambda: func.vmap(lambda *u: func.jvp(gradient, tensors, u)[1])(*stacked))
    products = {"forward": 2, "backward": 5, "tangent": 3 * 5, "curvature": 3 * 12}
    assert directions == {name: n * PRODUCT for name, n in products.items()}
    per_sample = count(lambda: func.vmap(gradient)(*stacked))
    assert per_sample == {"forward": 3 * FORWARD, "backward": 7.5 * FORWARD}


def test_a_tangent_in_v_alone_is_one_more_product():
    q, k, v = inputs()
    counts = count(lambda: func.jvp(lambda v: fa.flash_attn_func(q, k, v), (v,), (v,)))
    assert counts == {"tangent": FORWARD + PRODUCT}


@pytest.mark.parametrize(("device", "pairs"), [("cpu", 3 * 4 + 5 * 2), ("meta", 2 * 5 * 4)])
def test_packed_lengths_count_where_they_can_be_read(device, pairs):
    tensors = qkv(9, 7, batch=None, device=device)
    offsets = offsets_of([3, 5], device), offsets_of([4, 2], device)
    counts = count(lambda: fa.flash_attn_varlen_func(*tensors, *offsets, 5, 4))
    assert counts == {"forward": 2 * pairs * 4 * (4 + 4)}


@given(case=cases(features={"packed", "causal", "window", "offset", "v_dim"}, max_length=40))
def test_the_unmasked_mapping_counts_visible_pairs(case):
    function, tensors = case.bind(fa)
    counts = count(lambda: function(*tensors), custom_mapping=fa.unmasked_flop_mapping())
    uniform, _ = case.bind(fa.reference, softmax_scale=0.0, return_lse=True)
    pairs = uniform(*tensors)[1].exp().round().sum()  # a row's denominator counts its keys
    assert counts == Counter(forward=int(2 * pairs * (case.dim + case.v_dim)))
