"""The `_flash_attn_*` functions, against flash-attn's over simulated kernels and the definition."""

import importlib
import inspect

import pytest
import torch
from torch import func

import flash_attn_func as fa
from flash_attn_func import flash_attn_interface as ours

from ..simulators import simulated_gpu
from ..support.tools import qkv, randn

PLAIN = {
    "dropout_p": 0.0,
    "softmax_scale": 0.4,
    "causal": False,
    "window_size_left": -1,
    "window_size_right": -1,
    "softcap": 0.0,
    "alibi_slopes": None,
}
OPTIONS = [
    {},
    {"causal": True},
    {"window_size_left": 2, "window_size_right": 1, "softcap": 1.5},
    {"alibi_slopes": torch.tensor([0.1, 0.2, 0.3, 0.4])},
]
PACKED = {
    "cu_seqlens_q": torch.tensor([0, 4, 4, 9], dtype=torch.int32),
    "cu_seqlens_k": torch.tensor([0, 2, 3, 10], dtype=torch.int32),
    "max_seqlen_q": 5,
    "max_seqlen_k": 7,
}


def operands(packed, **options):
    return qkv(9, 10, batch=None, dim=8, **options) if packed else qkv(7, 5, dim=8, **options)


def forward(module, q, k, v, return_softmax=False, **options):
    function = module._flash_attn_forward if q.dim() == 4 else module._flash_attn_varlen_forward
    lengths = {} if q.dim() == 4 else PACKED
    return function(q, k, v, return_softmax=return_softmax, **{**PLAIN, **lengths, **options})


def backward(module, dout, q, k, v, out, lse, **options):
    function = module._flash_attn_backward if q.dim() == 4 else module._flash_attn_varlen_backward
    lengths = {} if q.dim() == 4 else PACKED
    # Slices of larger buffers, as a ring passes.
    buffers = [x.new_full((len(x) + 1, *x.shape[1:]), torch.nan)[1:] for x in (q, k, v)]
    function(
        dout, q, k, v, out, lse, *buffers, deterministic=True, **{**PLAIN, **lengths, **options}
    )
    return buffers


@pytest.fixture
def theirs():
    with simulated_gpu("flash_attn_2"):
        yield importlib.import_module("flash_attn.flash_attn_interface")


@pytest.mark.parametrize("name", ["forward", "backward", "varlen_forward", "varlen_backward"])
def test_signatures_as_a_ring_reads_them(theirs, name):
    expected = inspect.getfullargspec(getattr(theirs, f"_flash_attn_{name}")._init_fn)
    actual = inspect.getfullargspec(getattr(ours, f"_flash_attn_{name}"))
    assert (actual.args, actual.defaults) == (expected.args, expected.defaults)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_like_flash_attns_kernels_for_any_out_and_lse(theirs, packed, options):
    q, k, v = operands(packed, dtype=torch.float16)
    dout, out = torch.randn(2, *q.shape).half()
    own = forward(theirs, q, k, v, **options)[:2]
    lse = own[1].nan_to_num(posinf=0.0) + torch.rand(own[1].shape)
    expected = own, backward(theirs, dout, q, k, v, out, lse, **options)
    actual = forward(ours, q, k, v, **options)[:2]
    actual = actual, backward(ours, dout, q, k, v, out, lse, **options)
    torch.testing.assert_close(actual, expected, atol=4e-3, rtol=2e-3)


@pytest.mark.usefixtures("on_each_cpu_path")
@pytest.mark.parametrize("slopes", [None, torch.tensor([0.1, 0.2, 0.3, 0.4]).double()])
def test_blocks_of_keys_add_up_to_the_whole(slopes):
    q, k, v = qkv(6, 10)
    dout = randn(*q.shape)
    options = {"softmax_scale": 0.4, "softcap": 2.0, "alibi_slopes": slopes}

    def whole(q, k, v):
        last = fa.reference.flash_attn_func(
            q, k[:, 7:], v[:, 7:], causal=True, return_lse=True, **options
        )
        first = fa.reference.flash_attn_func(q, k[:, :7], v[:, :7], return_lse=True, **options)
        return fa.merge_attention(*zip(first, last, strict=True))

    out, pullback, lse = func.vjp(whole, q, k, v, has_aux=True)
    first = backward(ours, dout, q, k[:, :7], v[:, :7], out, lse, **options)
    last = backward(ours, dout, q, k[:, 7:], v[:, 7:], out, lse, causal=True, **options)
    actual = first[0] + last[0], *(torch.cat([first[i], last[i]], 1) for i in (1, 2))
    torch.testing.assert_close(actual, pullback(dout), atol=1e-12, rtol=1e-12)


def test_rows_past_the_last_offset_may_hold_anything():
    q, k, v = qkv(11, 12, batch=None)
    out, lse, _, _ = forward(ours, q, k, v)
    dout = randn(*q.shape)
    expected = backward(ours, dout, q, k, v, out, lse)
    dout[9:] = out[9:] = lse[:, 9:] = torch.nan
    torch.testing.assert_close(backward(ours, dout, q, k, v, out, lse), expected)
    assert not expected[0][9:].any()


@pytest.mark.parametrize("packed", [False, True])
def test_dropout_is_replayed_from_the_rng_state(packed):
    q, k, v = operands(packed, requires_grad=True)
    dout = randn(*q.shape)
    out, lse, dmask, state = forward(ours, q, k, v, return_softmax=True, dropout_p=0.4)
    reference = fa.reference.flash_attn_varlen_func if packed else fa.reference.flash_attn_func
    lengths = PACKED if packed else {}
    exact = reference(
        q, k, v, **lengths, dropout_p=0.4, softmax_scale=0.4, dropout_mask=~dmask.signbit()
    )
    assert not torch.equal(dmask[0].signbit(), dmask[-1].signbit())
    assert not torch.equal(forward(ours, q, k, v, dropout_p=0.4)[0], out)
    with torch.no_grad():
        actual = backward(ours, dout, q, k, v, out, lse, dropout_p=0.4, rng_state=state)
    torch.testing.assert_close((out, actual), (exact, torch.autograd.grad(exact, (q, k, v), dout)))
    for foreign in (None, torch.tensor([7, 64])):
        with pytest.raises(ValueError, match="rng_state"):
            backward(ours, dout, q, k, v, out, lse, dropout_p=0.4, rng_state=foreign)


def test_the_forward_pass_has_derivatives_in_out_and_lse():
    tensors = qkv(3, 2, batch=1, heads=2, kv_heads=1, dim=2, requires_grad=True)
    check = {"fast_mode": True, "check_forward_ad": True}
    assert torch.autograd.gradcheck(lambda *xs: forward(ours, *xs)[:2], tensors, **check)


def test_a_second_derivative_raises_rather_than_miss_the_lse():
    q, k, v = qkv(requires_grad=True)
    out, lse, _, _ = forward(ours, q, k, v)
    dout = randn(*q.shape)

    def dq(q):
        return backward(ours, dout, q, k, v, out.detach(), lse.detach())[0]

    torch.testing.assert_close(dq(q), torch.autograd.grad(out, q, dout)[0])
    with pytest.raises(RuntimeError, match="has no derivative"):
        (dq(q) + q).sum().backward()
    with pytest.raises(RuntimeError, match="has no derivative"):
        func.jvp(dq, (q,), (q,))


def test_one_graph_with_dropout():
    def step(dout, q, k, v):
        out, lse, _, state = forward(ours, q, k, v, dropout_p=0.3)
        return out, backward(ours, dout, q, k, v, out, lse, dropout_p=0.3, rng_state=state)

    tensors = randn(2, 6, 4, 4), *qkv()
    results = []
    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(1)
        results.append(function(*tensors))
    torch.testing.assert_close(*results)


def test_keys_in_use():
    q, k, v = operands(packed=True)
    used, leftpad = torch.tensor([2, 0, 6]), torch.tensor([1, 0, 2])

    def expected(rows, offsets):
        lengths = PACKED | {"cu_seqlens_k": torch.tensor(offsets)}
        return fa.reference.flash_attn_varlen_func(q, k[rows], v[rows], *lengths.values(), 0, 0.4)

    actual = forward(ours, q, k, v, seqused_k=used, leftpad_k=leftpad)[0]
    torch.testing.assert_close(actual, expected([1, 5, 6, 7, 8], [0, 1, 1, 5]))
    table = torch.tensor([[4, 0, 0], [0, 0, 0], [1, 0, 3]])
    pools = (x.unflatten(0, (5, 2)) for x in (k, v))
    actual = forward(ours, q, *pools, seqused_k=used, block_table=table)[0]
    torch.testing.assert_close(actual, expected([8, 9, 2, 3, 0, 1, 6, 7], [0, 2, 2, 8]))
    with pytest.raises(ValueError, match="seqused_k"):
        forward(ours, q, k, v, seqused_k=torch.tensor([3, 0, 6]))


def test_a_bad_argument_leaves_the_buffers_alone():
    q, k, v = qkv()
    out, lse, _, _ = forward(ours, q, k, v)
    dq = torch.zeros_like(q)
    for name, lse_given, dk in (("dk", lse, q), ("softmax_lse", lse.mT, None)):
        with pytest.raises(ValueError, match=f"{name} must have shape"):
            ours._flash_attn_backward(
                out, q, k, v, out, lse_given, dq, dk, None, deterministic=False, **PLAIN
            )
    assert not dq.any()
