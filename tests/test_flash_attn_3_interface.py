"""FlashAttention-3's functions, against the signatures and the reference that flash-attn ships."""

import inspect

import pytest
import torch
from torch import func

from flash_attn_func import flash_attn_3_interface as fa3
from flash_attn_func import flash_attn_with_kvcache

from .support.compare import curvatures, gradients, outputs
from .support.hopper import hopper_module
from .support.rotation import tables
from .support.tools import qkv, randn

FP8 = torch.float8_e4m3fn
OPTIONS = [
    {},
    {"causal": True, "softcap": 2.0},
    {"attention_chunk": 3},
    {"attention_chunk": 4, "causal": True},
    {"attention_chunk": 4, "window_size": (2, 1)},
]
CU_Q, CU_K = [0, 7, 7, 10, 15], [0, 3, 5, 16, 21]
PACKED = torch.tensor(CU_Q), torch.tensor(CU_K), 7, 11


def definition(q, k, v, qv=None, **options):
    reference = hopper_module("test_util").attention_ref
    return reference(q, k, v, qv=qv, upcast=False, **options)[0]


def packed_definition(q, k, v, qv=None, used_q=(7, 0, 3, 5), used_k=(3, 2, 11, 5), **options):
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    for b in range(4):
        rows, keys = slice(CU_Q[b], CU_Q[b] + used_q[b]), slice(CU_K[b], CU_K[b] + used_k[b])
        extra = None if qv is None else qv[None, rows]
        out[rows] = definition(q[None, rows], k[None, keys], v[None, keys], extra, **options)[0]
    return out


def assert_same_derivatives(ours, expected, tensors):
    for derivative in (outputs, gradients):
        torch.testing.assert_close(
            derivative(lambda *xs: (ours(*xs),), tensors),
            derivative(lambda *xs: (expected(*xs),), tensors),
        )


@pytest.mark.parametrize("name", sorted(set(fa3.__all__) - {"get_scheduler_metadata"}))
def test_signatures(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.default) for p in found if p.name != "return_attn_probs"]

    assert parameters(fa3) == parameters(hopper_module("flash_attn_interface"))


@pytest.mark.parametrize("lengths", [(5, 9), (9, 5)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_dense(lengths, options):
    q, k, _ = qkv(*lengths)
    assert_same_derivatives(
        lambda q, k, v, qv: fa3.flash_attn_func(q, k, v, qv=qv, **options),
        lambda *xs: definition(*xs, **options),
        (q, k, randn(*k.shape[:3], 6), randn(*q.shape[:3], 6)),
    )


@pytest.mark.parametrize("used", [{}, {"q": (6, 0, 1, 5), "k": (2, 1, 9, 4)}])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_packed(used, options):
    q, k, v = qkv(16, 23, batch=None)
    counts = {f"seqused_{side}": torch.tensor(count) for side, count in used.items()}
    limits = {f"used_{side}": count for side, count in used.items()}
    assert_same_derivatives(
        lambda q, k, v, qv: fa3.flash_attn_varlen_func(
            q, k, v, *PACKED, qv=qv, **counts, **options
        ),
        lambda *xs: packed_definition(*xs, **limits, **options),
        (q, k, v, randn(*q.shape)),
    )


def test_positional_order_tuning_and_lse():
    q, k, v = qkv(5, 3)
    tuning = {"num_splits": 4, "pack_gqa": True, "sm_margin": 8, "deterministic": True}
    out, lse = fa3.flash_attn_func(q, k, v, 0.25, True, return_attn_probs=True, **tuning)
    torch.testing.assert_close(out, definition(q / 2, k, v, causal=True))
    assert (lse[..., :2] == -torch.inf).all()
    torch.testing.assert_close(lse[:, 0, 2], (q[:, 2, 0] * k[:, 0, 0]).sum(-1) / 4)

    q, k, v = qkv(16, 23, batch=None)
    _, whole = fa3.flash_attn_varlen_func(q, k, v, *PACKED, return_attn_probs=True)
    _, lse = fa3.flash_attn_varlen_func(q, k, v, *PACKED, [5, 0, 3, 5], return_attn_probs=True)
    whole[:, 5:7] = -torch.inf
    torch.testing.assert_close(lse, whole)


def test_varlen_on_a_padded_batch():
    q, k, v = qkv(4, 6)
    used_q, used_k = torch.tensor([4, 2]), torch.tensor([3, 6])
    masks = {
        "query_padding_mask": torch.arange(4) < used_q[:, None],
        "key_padding_mask": torch.arange(6) < used_k[:, None],
    }
    actual = fa3.flash_attn_varlen_func(q, k, v, *[None] * 4, used_q, used_k, causal=True)
    torch.testing.assert_close(actual, definition(q, k, v, causal=True, **masks))


def test_qkvpacked():
    q, k, v = qkv()
    actual = fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), causal=True, num_heads_q=4)
    torch.testing.assert_close(actual, definition(q, k, v, causal=True))
    actual = fa3.flash_attn_qkvpacked_func(torch.stack([v, k, v], 2), attention_chunk=2)
    torch.testing.assert_close(actual, definition(v, k, v, attention_chunk=2))


def test_transforms_and_one_graph():
    options = {"attention_chunk": 4, "causal": True}

    def ours(q, k, v):
        used = torch.tensor([7, 0, 3, 5]), torch.tensor([3, 2, 11, 5])
        return (fa3.flash_attn_varlen_func(q, k, v, *PACKED, *used, **options),)

    tensors = qkv(16, 23, batch=None)
    expected = curvatures(lambda *xs: (packed_definition(*xs, **options),), tensors)
    torch.testing.assert_close(curvatures(ours, tensors), expected)
    (out,) = ours(*tensors)
    torch.testing.assert_close(func.vmap(ours)(*(x[None] for x in tensors))[0][0], out)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*tensors)[0], out)


def test_fp8_is_descaled_in_each_layout():
    q, k, v = (x.to(FP8) for x in qkv(5, 5))
    # Powers of two leave the products exact.
    factors = {f"{name}_descale": 2.0 ** torch.randint(-2, 2, (2, 2)) for name in "qkv"}
    expected = definition(q.float(), k.float(), v.float(), **factors).bfloat16()
    offsets = torch.tensor([0, 5, 10])
    packed = (x.flatten(0, 1) for x in (q, k, v))
    for actual in (
        fa3.flash_attn_func(q, k, v, **factors),
        fa3.flash_attn_varlen_func(*packed, offsets, offsets, 5, 5, **factors).view(q.shape),
        fa3.flash_attn_with_kvcache(q, k, v, **factors),
    ):
        torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)
    with pytest.raises(ValueError, match="k_descale needs q, k and v in"):
        fa3.flash_attn_func(*qkv(), k_descale=factors["k_descale"])


def test_kvcache_appends_like_flash_attn_2s():
    q, k, v = qkv(2)
    caches, rotary = randn(2, 2, 8, 2, 4), tables(8, 2, torch.float64)
    lengths, expected_caches = torch.tensor([3, 5]), caches.clone()
    metadata = fa3.get_scheduler_metadata(2, 2, 8, 4, 2, 4, lengths, causal=True)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, None, *rotary, lengths,
        causal=True, scheduler_metadata=metadata, return_softmax_lse=True,
    )  # fmt: skip
    expected = flash_attn_with_kvcache(
        q, *expected_caches, k, v, *rotary, lengths, causal=True, return_softmax_lse=True
    )
    torch.testing.assert_close((out, lse, caches), (*expected, expected_caches))
    for name, value in {
        "qv": q,
        "attention_chunk": 2,
        "cu_seqlens_q": lengths,
        "cu_seqlens_k_new": lengths,
        "rotary_seqlens": lengths,
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            fa3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, **{name: value})
    assert torch.equal(caches, expected_caches)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("paged", [False, True])
def test_kvcache_that_is_only_read(packed, paged):
    q, qv = randn(2, 2, 3, 4, 4)
    caches, options = randn(2, 3, 8, 2, 4), {"attention_chunk": 4, "causal": True}
    caches[:, 2, 7:] = caches[:, 2, :1] = caches[:, 0, 6:] = caches[:, 1] = torch.nan
    expected = torch.cat(
        [
            definition(q[:1], *caches[:, 2:, 1:7], qv[:1], **options),
            definition(q[1:], *caches[:, :1, :6], qv[1:], **options),
        ]
    )
    options |= {"cache_seqlens": torch.tensor([7, 6]), "cache_leftpad": torch.tensor([1, 0])}
    if paged:
        caches = caches.view(2, 6, 4, 2, 4)
        options["page_table"] = torch.tensor([[4, 5], [0, 1]])
    else:
        options["cache_batch_idx"] = torch.tensor([2, 0])
    if packed:
        q, qv, expected = (x.flatten(0, 1) for x in (q, qv, expected))
        options |= {"cu_seqlens_q": torch.tensor([0, 3, 6]), "max_seqlen_q": 3}
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *caches, qv=qv, return_softmax_lse=True, **options
    )
    torch.testing.assert_close(out, expected)
    assert lse.shape == ((4, 6) if packed else (2, 4, 3))


def test_combine():
    q, k, v = qkv(5, 8)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    outs, lses = zip(
        *(fa3.flash_attn_func(q, *half, return_attn_probs=True) for half in halves), strict=True
    )
    buffer = torch.empty(q.shape)
    _, lse = fa3.flash_attn_combine(torch.stack(outs), torch.stack(lses).mT, buffer, torch.float32)
    torch.testing.assert_close(buffer, definition(q, k, v).float())
    torch.testing.assert_close(lse, lses[0].logaddexp(lses[1]).mT)
