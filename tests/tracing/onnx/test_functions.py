"""An exported call gives the reference's result in onnxruntime, at sizes other than the example's.

The dynamo exporter is slow, so it gets only some calls unless ONNX_EXPORT_EVERYTHING is set.
"""

import functools
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from torch.testing import assert_close

import flash_attn_func as fa

from ...support.cases import offsets_of
from .exporting import EXPORTS_EVERYTHING, exported

HEADS, KV_HEADS, DIM, BLOCKS, PAGE = 4, 2, 8, 7, 3
AXES = {
    "q": {0: "batch", 1: "queries"},
    "kv": {0: "batch", 1: "keys"},
    "mask": {0: "batch", 2: "queries", 3: "keys"},
    "bias": {1: "queries", 2: "keys"},
    "q_ids": {0: "batch", 1: "queries"},
    "kv_ids": {0: "batch", 1: "keys"},
    "offset": {0: "batch"},
    "packed_q": {0: "total_q"},
    "packed_kv": {0: "total_k"},
    "cu_q": {0: "bounds"},
    "cu_k": {0: "bounds"},
    "pages": {0: "bounds"},
}


def inputs(batch, queries, keys, lengths_q, lengths_k):
    mask = torch.rand(batch, 1, queries, keys) < 0.7
    mask[0, 0, 0] = False
    return {
        "q": torch.randn(batch, queries, HEADS, DIM),
        "kv": torch.randn(batch, keys, 2, KV_HEADS, DIM),
        "mask": mask,
        "bias": torch.rand(HEADS, queries, keys).sub(0.3).relu().log(),
        "q_ids": torch.randint(-1, 2, (batch, queries)),
        "kv_ids": torch.randint(-1, 2, (batch, keys)),
        "offset": torch.randint(-2, 3, (batch,)),
        "packed_q": torch.randn(sum(lengths_q) + 2, HEADS, DIM),
        "packed_kv": torch.randn(sum(lengths_k) + 1, 2, KV_HEADS, DIM),
        "cu_q": offsets_of(lengths_q),
        "cu_k": offsets_of(lengths_k),
        "pool": torch.randn(BLOCKS, PAGE, 2, KV_HEADS, DIM),
        "pages": torch.randint(BLOCKS, (len(lengths_k) + 1, 4), dtype=torch.int32),
        "per_head": torch.rand(HEADS),
        "table": torch.randn(HEADS, 40),
    }


EXAMPLE = 2, 5, 6, [3, 4], [5, 6]
OTHER_SIZES = {
    "more keys": (3, 7, 12, [2, 0, 6, 3], [9, 4, 2, 0]),
    "more queries": (5, 9, 4, [4, 1, 3], [1, 1, 12]),
    "one query": (1, 1, 3, [1], [2]),
}


def _three(q):
    return torch.stack([q, q.cos(), q.sin()], -3)


def _relative(x):
    return lambda score, b, h, i, j: score + x.table[h, j - i] * (b + 1) / x.q.shape[1]


def _striped(b, h, i, j):
    return ((i - j) // 2 % 3 != 1) | (j == h)


def _packed(x):
    return x.cu_q, x.cu_k, x.packed_q.shape[0], x.packed_kv.shape[0]


def _heads_first(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


def sdpa(f, x):
    attend = fa.scaled_dot_product_attention if f is fa else F.scaled_dot_product_attention
    return attend(*_heads_first(x.q, x.k, x.v), is_causal=True, enable_gqa=True, scale=0.5)


def sdpa_of_five_axes(f, x):
    q = x.q.view(*x.q.shape[:2], KV_HEADS, -1, DIM).permute(0, 2, 3, 1, 4)
    k, v = (tensor.unsqueeze(2) for tensor in _heads_first(x.k, x.v))
    if f is fa:
        return fa.scaled_dot_product_attention(q, k, v, x.mask.unsqueeze(1))
    out = f.flash_attn_func(x.q, x.k, x.v, attn_mask=x.mask)
    return out.unflatten(2, (KV_HEADS, -1)).permute(0, 2, 3, 1, 4)


def flex(f, x):
    if f is fa:
        return fa.flex_attention(*_heads_first(x.q, x.k, x.v), _relative(x), enable_gqa=True)
    return f.flash_attn_func(x.q, x.k, x.v, score_mod=_relative(x)).transpose(1, 2)


def merged(f, x):
    def part(mask):
        return f.flash_attn_func(x.q, x.k, x.v, attn_mask=mask, return_lse=True)

    first = (x.kv_ids > 0)[:, None, None]
    if f is fa:
        return fa.merge_attention(*zip(part(x.mask & first), part(x.mask & ~first), strict=True))
    return part(x.mask)


def weights(f, x):
    options = {"causal": True, "attn_mask": x.mask, "alibi_slopes": x.per_head, "sinks": x.per_head}
    if f is fa:
        return fa.attention_weights(x.q, x.k, [-1, 0], **options)
    identity = torch.eye(x.k.shape[1], dtype=x.q.dtype)[None, :, None].expand(*x.k.shape[:3], -1)
    return f.flash_attn_func(x.q, x.k, identity, **options).transpose(1, 2)[:, :, [-1, 0]]


def cache(f, x):
    lengths = (x.offset + 2).clamp(max=x.k.shape[1])
    if f is fa:
        return fa.flash_attn_with_kvcache(x.q, x.k, x.v, cache_seqlens=lengths, causal=True)
    return f.flash_attn_func(
        x.q,
        x.k,
        x.v,
        causal=True,
        q_offset=lengths - x.q.shape[1],
        attn_mask=(torch.arange(x.k.shape[1]) < lengths[:, None])[:, None, None],
    )


# Each takes the package or the reference, and the inputs.
CALLS = {
    "plain": lambda f, x: f.flash_attn_qkvpacked_func(_three(x.q)),
    "causal, with lse": lambda f, x: f.flash_attn_kvpacked_func(
        x.q, x.kv, causal=True, return_lse=True
    ),
    "window, softcap, ALiBi, bias and sinks": lambda f, x: f.flash_attn_func(
        x.q, x.k, x.v[..., :3], window_size=(3, 1), softcap=1.5, alibi_slopes=x.per_head,
        attn_mask=x.bias, sinks=x.per_head * torch.tensor([0, 1, -9, 200]), q_offset=1,
        return_lse=True,
    ),
    "segments, offsets and a tensor scale": lambda f, x: f.flash_attn_func(
        x.q, x.k, x.v, softmax_scale=x.per_head[0], causal=True, q_offset=x.offset,
        q_segment_ids=x.q_ids, kv_segment_ids=x.kv_ids, return_attn_probs=True,
    )[:2],
    "packed": lambda f, x: f.flash_attn_varlen_qkvpacked_func(
        _three(x.packed_q), x.cu_q, x.packed_q.shape[0], causal=True
    ),
    "packed, with options": lambda f, x: f.flash_attn_varlen_kvpacked_func(
        x.packed_q, x.packed_kv, *_packed(x), window_size=(4, 1), return_lse=True,
        alibi_slopes=x.per_head * (x.cu_k[1:, None] % 3), mask_mod=_striped,
        score_mod=lambda score, b, h, i, j: score * (b + 1),
    ),
    "paged": lambda f, x: f.flash_attn_varlen_func(
        x.packed_q, *x.pool.unbind(2), *_packed(x), causal=True, block_table=x.pages[1:]
    ),
    **{f.__name__: f for f in (sdpa, sdpa_of_five_axes, flex, merged, weights, cache)},
}  # fmt: skip


def results_of(call, functions, tensors):
    k, v = tensors["kv"].unbind(2)
    results = call(functions, SimpleNamespace(**tensors, k=k, v=v))
    results = [results] if isinstance(results, torch.Tensor) else results
    return [x.reshape(x.shape) for x in results]  # later layers must get dynamic sizes too


@functools.cache
def session(exporter, name):
    return exported(
        exporter, functools.partial(results_of, CALLS[name], fa), inputs(*EXAMPLE), AXES
    )


WITH_DYNAMO = CALLS if EXPORTS_EVERYTHING else ["window, softcap, ALiBi, bias and sinks"]


@pytest.mark.parametrize(
    ("exporter", "name"), [*product(["torchscript"], CALLS), *product(["dynamo"], WITH_DYNAMO)]
)
def test_like_the_reference(exporter, name):
    for sizes in OTHER_SIZES.values():
        tensors = inputs(*sizes)
        exact = {key: x.double() if x.is_floating_point() else x for key, x in tensors.items()}
        expected = [x.float() for x in results_of(CALLS[name], fa.reference, exact)]
        assert_close(session(exporter, name)(tensors), expected)


def test_an_example_without_queries():
    call, tensors = functools.partial(results_of, sdpa, fa), inputs(*OTHER_SIZES["more keys"])
    example = tensors | {"q": tensors["q"][:, :0]}
    assert_close(exported("torchscript", call, example, AXES)(tensors), call(tensors))


@pytest.mark.parametrize("name", ["segments, offsets and a tensor scale", "packed, with options"])
def test_nan_in_padding_reaches_nothing(name):
    run, tensors = session("torchscript", name), inputs(*OTHER_SIZES["more keys"])
    expected = run(tensors)
    tensors["q"][tensors["q_ids"] < 0] = tensors["kv"][tensors["kv_ids"] < 0] = torch.nan
    tensors["packed_q"][-2:] = tensors["packed_kv"][-1:] = torch.nan
    assert_close(run(tensors), expected)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("packed", {"cu_q": offsets_of([3, 40])}),
        ("packed", {"cu_q": offsets_of([3, -1])}),
        ("paged", {"pages": torch.full((3, 4), BLOCKS, dtype=torch.int32)}),
        ("cache", {"offset": torch.tensor([0, -3])}),  # gives a negative cache_seqlens
        ("flex", inputs(1, 2, 42, [1], [1])),  # reads past the end of the score function's table
    ],
)
def test_bad_values_fail_in_onnxruntime(name, changes):
    with pytest.raises((Fail, InvalidArgument), match="Gather"):
        session("torchscript", name)(inputs(*EXAMPLE) | changes)
