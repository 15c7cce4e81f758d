"""What single options promise beyond matching the reference."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._backends import aten_cpu

from ..support.cases import offsets_of
from ..support.compare import assert_accurate, gradients, tangents
from ..support.tools import Calls, assert_like_reference, qkv, randn

SHAPES = {"softmax_scale": (), "alibi_slopes": (4,), "sinks": (4,), "attn_mask": (6, 6)}


def test_the_reference_matches_torch():
    q, k, v = qkv(5, 7)
    mask = randn(2, 1, 5, 7)
    ours = fa.reference.flash_attn_func(q, k, v, causal=True, window_size=(3, 5), attn_mask=mask)
    mask = mask.masked_fill(~torch.ones(5, 7, dtype=torch.bool).tril(2).triu(-1), -torch.inf)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    assert_close(
        ours, F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)
    )


@pytest.mark.parametrize("name", SHAPES)
def test_an_option_learns_while_q_k_and_v_are_frozen(name):
    tensors, value = qkv(), randn(*SHAPES[name])

    def gradient(module):
        return gradients(lambda x: (module.flash_attn_func(*tensors, **{name: x}),), [value])

    assert gradient(fa)[0].all()
    assert_like_reference(gradient)


@pytest.mark.parametrize("derivative", [gradients, tangents])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", SHAPES)
def test_option_derivatives_in_half_types(name, dtype, derivative):
    samples = [(qkv(dtype=dtype), torch.rand(SHAPES[name])) for _ in range(30)]

    def collect(module, precision=None):
        def one(tensors, value):
            tensors, value = [t.to(precision) for t in tensors], value.to(precision)
            attend = partial(module.flash_attn_func, *tensors)
            return derivative(lambda x: (attend(**{name: x}),), (value,))[0]

        return torch.stack([one(*sample) for sample in samples])

    exact = collect(fa.reference, torch.float64)
    assert_accurate(collect(fa), exact, collect(fa.reference), precision=dtype)


def test_the_two_kinds_of_lse():
    tensors = qkv(5, 2, dtype=torch.bfloat16, requires_grad=True)
    _, lse = fa.flash_attn_func(*tensors, causal=True, return_lse=True)
    out, flash_lse, dmask = fa.flash_attn_func(*tensors, causal=True, return_attn_probs=True)
    assert lse.dtype is flash_lse.dtype is torch.float32
    assert (lse[..., :3] == -torch.inf).all()
    assert (flash_lse[..., :3] == torch.inf).all()
    assert torch.equal(lse[..., 3:], flash_lse[..., 3:])
    assert [t.requires_grad for t in (out, lse, flash_lse, dmask)] == [True, True, False, False]
    assert (dmask.shape, dmask.dtype) == ((0,), torch.bfloat16)


def test_sinks_at_the_extremes():
    tensors, sinks = qkv(5, 2), torch.tensor([-torch.inf, -800.0, 0.5, 800.0], dtype=torch.float64)

    def compute(module):
        def attend(*t):
            return module.flash_attn_func(*t[:3], causal=True, sinks=t[3], return_lse=True)

        hessian = func.hessian(lambda q: attend(q, *tensors[1:], sinks)[0].square().sum())
        return attend(*tensors, sinks), hessian(tensors[0])

    assert_like_reference(compute)
    assert_close(compute(fa)[0][1][0, :, 0], sinks)  # a row with no key has only its sink


def test_a_mask_reaches_the_operator_uncopied():
    mask = torch.rand(6, 6) < 0.5
    with Calls() as calls:
        fa.flash_attn_func(*qkv(), attn_mask=mask)
    given = calls.problems["forward"].mask
    assert (given.shape, given.data_ptr()) == ((1, 1, 6, 6), mask.data_ptr())


POSITIONS = torch.arange(1024)
BEHIND = POSITIONS[:, None] - POSITIONS


@pytest.mark.parametrize("backend", ["tiled", "aten_cpu"])
@pytest.mark.parametrize(
    "options",
    [
        {"window_size": (32, 0)},
        {"window_size": (32, 0), "q_offset": torch.tensor([0, 10])},
        {"attn_mask": (BEHIND.abs() < 16) | (POSITIONS < 4)},
        {"q_segment_ids": (POSITIONS // 128 % 7).expand(2, -1)},
    ],
    ids=["window", "offsets", "mask with a hole", "repeating segments"],
)
def test_hidden_tiles_are_skipped(backend, options, monkeypatch):
    scores, kernel, bmm = [], aten_cpu.cpu_flash_forward, torch.bmm

    def counted_kernel(q, k, *args, **kwargs):
        scores.append(q[..., 0].numel() * k.shape[2])
        return kernel(q, k, *args, **kwargs)

    def counted_product(weights, v):
        scores.append(weights.numel())
        return bmm(weights, v)

    monkeypatch.setattr(aten_cpu, "cpu_flash_forward", counted_kernel)
    monkeypatch.setattr(torch, "bmm", counted_product)
    tensors = qkv(1024, heads=1, kv_heads=1)
    with fa.use_backend(backend):
        assert_like_reference(lambda module: module.flash_attn_func(*tensors, **options))
    assert 0 < sum(scores) < 0.4 * 2 * 1024**2


def test_paged_keys_ignore_unused_table_entries():
    q, (k, v) = randn(5, 4, 4), (randn(6, 4, 2, 4) for _ in range(2))
    lengths = offsets_of([2, 3]), offsets_of([7, 3]), 3, 7
    table = torch.tensor([[4, 1], [2, -1]])
    k[0] = v[0] = torch.nan
    assert_like_reference(lambda m: m.flash_attn_varlen_func(q, k, v, *lengths, block_table=table))


def test_the_output_can_be_changed_in_place_when_no_backward_needs_it():
    out = fa.flash_attn_func(*qkv())
    bias = randn(4, requires_grad=True)
    out += bias
    out.sum().backward()
    assert_close(bias.grad, torch.full_like(bias, 2 * 6 * 4))
