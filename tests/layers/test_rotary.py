"""Rotary embeddings against multiplication by a complex number, one token at a time."""

import importlib
import inspect

import pytest
import torch
from torch import func

from flash_attn_func.layers import rotary
from flash_attn_func.layers.rotary import apply_rotary_emb

from ..simulators import simulated_gpu
from ..support.rotation import rotated, tables

COS, SIN = tables(12, 3, torch.float64)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def expected(x, offsets, interleaved=False, cos=COS, sin=SIN):
    positions = torch.as_tensor(offsets).reshape(-1, 1) + torch.arange(x.shape[1])
    return rotated(x, cos, sin, positions, interleaved)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dim", [6, 9])
@pytest.mark.parametrize("offsets", [0, 7, torch.tensor(2), torch.tensor([7, 1]).int(), [7, 1]])
def test_dense(interleaved, dim, offsets):
    x = randn(2, 5, 2, dim)
    actual = apply_rotary_emb(x, COS, SIN, interleaved, seqlen_offsets=offsets)
    torch.testing.assert_close(actual, expected(x, offsets, interleaved))


@pytest.mark.parametrize("offsets", [3, torch.tensor([7, 12, 1])])
def test_packed(offsets):
    x, each = randn(30, 2, 8), torch.as_tensor(offsets).expand(3)
    actual = apply_rotary_emb(x, COS, SIN, False, False, offsets, torch.tensor([0, 4, 4, 10]), 6)
    parts = expected(x[None, :4], each[0])[0], expected(x[None, 4:10], each[2])[0], x[10:]
    torch.testing.assert_close(actual, torch.cat(parts))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_once(dtype):
    x, cos, sin = (t.to(dtype) for t in (randn(2, 9, 4, 8), COS, SIN))
    exact = expected(x.double(), 0, False, cos.double(), sin.double())
    actual = apply_rotary_emb(x, cos, sin)
    assert actual.dtype == dtype
    assert ((actual - exact).abs() <= 0.51 * torch.finfo(dtype).eps * exact.abs() + 1e-7).all()


@pytest.mark.parametrize("inplace", [False, True])
def test_every_derivative_in_x_cos_and_sin(inplace):
    def function(x, cos, sin):
        return apply_rotary_emb(x * 1, cos, sin, inplace=inplace, seqlen_offsets=torch.tensor([1]))

    inputs = [t.clone().requires_grad_() for t in (randn(1, 2, 1, 7), COS[:3], SIN[:3])]
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs)


def test_vmap_over_offsets_and_cu_seqlens():
    def function(x, offsets, cu_seqlens):
        return apply_rotary_emb(x, COS, SIN, seqlen_offsets=offsets, cu_seqlens=cu_seqlens)

    arguments = (
        randn(2, 8, 1, 6),
        torch.tensor([[0, 1], [2, 3]]),
        torch.tensor([[0, 3, 8], [0, 1, 2]]),
    )
    loop = torch.stack([function(*sample) for sample in zip(*arguments, strict=True)])
    torch.testing.assert_close(func.vmap(function)(*arguments), loop)


def test_compiles_whole():
    def function(x, offsets):
        dense = apply_rotary_emb(x * 1, COS, SIN, True, True, offsets)
        return dense, apply_rotary_emb(x[0], COS, SIN, cu_seqlens=torch.tensor([0, 2, 5]))

    arguments = randn(2, 5, 2, 8), torch.tensor([3, 0])
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), function(*arguments))


def test_in_place_on_a_slice_keeps_the_gradient():
    def loss(x, inplace):
        qk = x * 1
        q = apply_rotary_emb(qk[:, :, 0], COS, SIN, inplace=inplace)
        return ((qk[:, :, 0] if inplace else q) * qk[:, :, 1]).sum()

    x = randn(2, 5, 2, 2, 8)
    torch.testing.assert_close(func.grad(loss)(x, True), func.grad(loss)(x, False))


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: (x * 1).chunk(2, 2)[0]], ids=["leaf", "chunk"]
)
def test_in_place_where_autograd_forbids_it(view):
    x = view(randn(2, 5, 2, 8).requires_grad_())
    before = x.detach().clone()
    with pytest.warns(UserWarning, match="use the tensor that it returns"):
        actual = apply_rotary_emb(x, COS, SIN, inplace=True)
    torch.testing.assert_close(actual, expected(before, 0))
    assert torch.equal(x, before)
    assert actual.requires_grad


@pytest.mark.filterwarnings("ignore:the rotary embedding cannot overwrite")
def test_training_on_an_input_that_could_not_be_overwritten_raises():
    def loss(x, keeps_result):
        q, k = (x * 1).chunk(2, 2)
        rotated = apply_rotary_emb(q, COS, SIN, inplace=True)
        return ((rotated if keeps_result else q) * k).sum()

    x = randn(2, 5, 2, 8)
    by_formula = func.grad(lambda x: (expected(x[:, :, :1], 0) * x[:, :, 1:]).sum())
    torch.testing.assert_close(func.grad(loss)(x, True), by_formula(x))
    with pytest.raises(RuntimeError, match="used unrotated"):
        loss(x.requires_grad_(), False).backward()


def test_packed_qkv_and_kv():
    q, k, v = randn(2, 5, 4, 8), randn(2, 5, 4, 8), randn(2, 5, 4, 8)
    turned_q, turned_k = expected(q, 2), expected(k, 2, False, SIN, COS)
    qkv = torch.stack([q, k, v], 2)
    assert rotary.apply_rotary_emb_qkv_(qkv, COS, SIN, SIN, COS, seqlen_offsets=2) is qkv
    torch.testing.assert_close(qkv, torch.stack([turned_q, turned_k, v], 2))
    grouped = torch.cat([q, k[:, :, :1], v[:, :, :1]], 2)
    rotary.apply_rotary_emb_qkv_(grouped, COS, SIN, SIN, COS, False, 2, num_heads_q=4)
    torch.testing.assert_close(grouped, torch.cat([turned_q, turned_k[:, :, :1], v[:, :, :1]], 2))
    kv = torch.stack([k, v], 2)
    assert rotary.apply_rotary_emb_kv_(kv, SIN, COS, seqlen_offsets=2) is kv
    torch.testing.assert_close(kv, torch.stack([turned_k, v], 2))


def test_signatures_and_conventions_are_flash_attns():
    pytest.importorskip("triton")
    with simulated_gpu("flash_attn_2"):
        theirs = importlib.import_module("flash_attn.layers.rotary")
    for name in rotary.__all__:
        ours, own = (
            inspect.signature(getattr(m, name)).parameters.values() for m in (rotary, theirs)
        )
        ours = [p for p in ours if p.name != "pos_idx_in_fp32"]  # flash-attn 2.7 has it
        assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in own]
    x = randn(2, 12, 2, 8)
    for interleaved in (False, True):
        plain = theirs.apply_rotary_emb_torch(x, COS, SIN, interleaved)
        torch.testing.assert_close(apply_rotary_emb(x, COS, SIN, interleaved), plain)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqlen_offsets": 8}, "12 rows, which do not cover 5 positions from seqlen_offsets=8"),
        ({"seqlen_offsets": -1}, "seqlen_offsets=-1"),
        ({"seqlen_offsets": torch.tensor([0, 8])}, "below 12, got 12"),
        ({"seqlen_offsets": torch.tensor([0, 1, 2])}, "seqlen_offsets must fit"),
        ({"sin": SIN[:, :2]}, "cos and sin must have one shape"),
        ({"x": randn(2, 5, 2, 4)}, "at most 2 columns"),
        ({"x": randn(5, 2, 8)}, "x must have shape"),
        ({"x": randn(5, 2, 8), "cu_seqlens": [0, 4, 3]}, "each length in cu_seqlens"),
        ({"x": randn(5, 2, 8), "cu_seqlens": [0, 6]}, "each length in cu_seqlens"),
        ({"x": randn(5, 2, 8), "cu_seqlens": [1, 4]}, "the first offset in cu_seqlens"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        apply_rotary_emb(**({"x": randn(2, 5, 2, 8), "cos": COS, "sin": SIN} | changes))
