"""A trace made from one call gives the eager result for other values, and for other sizes."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func import bert_padding
from flash_attn_func import flash_attn_3_interface as fa3
from flash_attn_func.layers.rotary import RotaryEmbedding, apply_rotary_emb, apply_rotary_emb_qkv_

from ..simulators import simulated_gpu
from ..support.rotation import tables
from ..support.tools import randn

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated"),
]
COS, SIN = tables(32, 2, torch.float64)
T = torch.tensor


def jit_trace(function, example):
    return torch.jit.trace(function, example, check_trace=False)


JIT_TRACE = pytest.param(jit_trace, marks=pytest.mark.torchscript)


def fx_trace(function, example):
    return make_fx(function)(*example)


def export(function, example):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    return torch.export.export(Model(), example, strict=False).module()


def assert_trace_holds(tracer, function, example, other):
    def copies(tensors):
        return tuple(x.clone() if x.is_contiguous() else x for x in tensors)

    traced, ours, eager = tracer(function, copies(example)), copies(other), copies(other)
    assert_close((traced(*ours), ours), (function(*eager), eager))


def decode(x, cache, lengths, scale):
    return fa.flash_attn_with_kvcache(
        x, cache[0], cache[1], x.sin(), x.cos(), COS, SIN, lengths, softmax_scale=scale, causal=True
    )


def decode_pages(x, cache, lengths, table):
    return fa.flash_attn_with_kvcache(
        x, cache[0], cache[1], x, x, cache_seqlens=lengths, block_table=table
    )


def packed(x, offsets, longest):
    return fa.flash_attn_varlen_func(x, x, x, offsets, offsets, longest, longest, causal=True)


def paged(x, pool, offsets, longest, table):
    return fa.flash_attn_varlen_func(
        x, pool, pool, T([0, 1, 2]), offsets, 1, longest, block_table=table
    )


def dense(x, scale, offset):
    return fa.flash_attn_func(x, x, x, softmax_scale=scale, causal=True, q_offset=offset)


def masked(x, mask):
    return fa.scaled_dot_product_attention(x, x, x, mask)


def rotary(x, offsets, bounds):
    return apply_rotary_emb(x, COS, SIN, seqlen_offsets=offsets, cu_seqlens=bounds)


OTHER_VALUES = {
    decode: lambda n: (randn(2, 1, 2, 4), randn(2, 2, 24, 2, 4), T([3, 5]) * n, T(0.25 * n)),
    decode_pages: lambda n: (
        *(randn(2, 1, 2, 4), randn(2, 4, 12, 2, 4)),
        *(T([3, 5]) * n, (T([[0, 1], [2, 3]]) + n) % 4),
    ),
    packed: lambda n: (randn(8, 2, 4), T([0, 3 + n, 8]), T(3 + n)),
    paged: lambda n: (
        *(randn(2, 2, 4), randn(4, 4, 2, 4)),
        *(T([0, n, 3 * n]), T(2 * n), T([[0, 1], [2, 3]])),
    ),
    dense: lambda n: (randn(2, 5, 2, 4).bfloat16(), T(0.3 * n), T([n, -n])),
    rotary: lambda n: (randn(8, 2, 4), T([n, 2 * n]), T([0, n, 8])),
}


@pytest.mark.parametrize("tracer", [JIT_TRACE, fx_trace, export])
@pytest.mark.parametrize("function", OTHER_VALUES)
def test_other_values(function, tracer):
    inputs = OTHER_VALUES[function]
    assert_trace_holds(tracer, function, inputs(1), inputs(4))


@pytest.mark.torchscript
def test_a_trace_with_an_expanded_mask_reads_all_of_another():
    x, mask = randn(2, 3, 2, 5, 4), randn(2, 3, 2, 5, 5)
    assert_trace_holds(jit_trace, masked, (x, mask[:1, :1].expand_as(mask)), (x, mask))


def unpadded(x, mask):
    tokens, indices, offsets, longest, _ = bert_padding.unpad_input(x, mask)
    return bert_padding.pad_input(packed(tokens, offsets, longest), indices, *mask.shape)


def concatenated(x, mask):
    tokens, _, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, mask)
    return packed(tokens, offsets, longest)


def from_sizes(x):
    return dense(x, x.shape[1] ** -1.0, x.shape[1] - 3)


def whole_cache(x, cache):
    return fa.flash_attn_with_kvcache(x, cache, cache, causal=True)


def rotary_heads(x):
    return apply_rotary_emb_qkv_(x, COS, SIN, num_heads_q=x.shape[2] - 2)


def five_axes(x, mask):
    return fa.scaled_dot_product_attention(x, x, x, mask)


def first_weights(x, mask):
    return fa.attention_weights(x, x, 0, attn_mask=mask)


def last_weights(x):
    return fa.attention_weights(x, x, [0, -1])


def append_to_rows(x, cache, lengths, rows):
    return fa.flash_attn_with_kvcache(
        x, cache[0], cache[1], x, x, cache_seqlens=lengths, cache_batch_idx=rows
    )


def after_a_past(qkv, past):
    return RotaryEmbedding(4)(qkv, seqlen_offset=past.shape[0])


def longer_keys(q, kv):
    return RotaryEmbedding(4, scale_base=8)(q, kv)


def chunks_of_a_cache(x, cache):
    return fa3.flash_attn_with_kvcache(x, cache, cache, attention_chunk=3, causal=True)


def packed_fp8(x, offsets, factors):
    x = x.to(torch.float8_e4m3fn)
    return fa3.flash_attn_varlen_func(x, x, x, offsets, offsets, 16, 16, k_descale=factors)


def fp8_cache(x, cache, factors):
    x, cache = x.to(torch.float8_e4m3fn), cache.to(torch.float8_e4m3fn)
    return fa3.flash_attn_with_kvcache(x, cache, cache, k_descale=factors)


def padded_batch(n):
    return randn(1 + n, 3 * n, 2, 4), (torch.arange(3 * n) < torch.arange(1 + n)[:, None] + n).int()


OTHER_SIZES = {
    unpadded: padded_batch,
    concatenated: padded_batch,
    from_sizes: lambda n: (randn(2, 4 * n, 2, 4),),
    whole_cache: lambda n: (randn(1 + n, n, 2, 4), randn(1 + n, 5 * n, 2, 4)),
    rotary_heads: lambda n: (randn(2, 3 * n, 3 + n, 4),),
    rotary: lambda n: (randn(5 * n, 2, 4), T([1, 2]), T([0, n, 5 * n])),
    masked: lambda n: (randn(n, 3 * n, 4), randn(3 * n, 3 * n)),
    five_axes: lambda n: (randn(n, 2, 2, 3, 4), randn(n, 2, 1, 3, 3)),
    first_weights: lambda n: (randn(2, n, 2, 4), randn(n, n)),
    last_weights: lambda n: (randn(2, 3 * n, 2, 4),),
    append_to_rows: lambda n: (
        *(randn(n, n, 2, 4), randn(2, n, 3 * n, 2, 4)),
        *(T([2 * n] * n), torch.arange(n).flip(0)),
    ),
    chunks_of_a_cache: lambda n: (randn(n, 2, 2, 4), randn(n, 5 * n, 2, 4)),
    packed_fp8: lambda n: (randn(2 * n - 1, 2, 4), T([0, n, 2 * n - 1]), randn(2, 2)),
    fp8_cache: lambda n: (randn(n, 2, 2, 4), randn(n, 5 * n, 2, 4), randn(n, 2)),
    after_a_past: lambda n: (randn(2, 3, 3, 2, 4), randn(2 * n)),
    longer_keys: lambda n: (randn(2, 3, 2, 4), randn(2, 2 * n, 2, 2, 4)),
}


@pytest.mark.parametrize("function", OTHER_SIZES)
@pytest.mark.torchscript
def test_other_sizes_under_jit_trace(function):
    inputs = OTHER_SIZES[function]
    assert_trace_holds(jit_trace, function, inputs(1), inputs(4))


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.torchscript
def test_any_leading_axis_may_broadcast_otherwise_than_in_the_example(axes):
    def inputs(shapes):
        return tuple(randn(*shape, 3, 4) for shape in shapes)

    full, ones = (2, 3, 2)[:axes], (1,) * axes
    partly = [(*full[:axis], 1, *full[axis + 1 :]) for axis in range(axes)]
    calls = [[ones] * 3, [full] * 3, [(1, *full[1:]), full[1:], full[1:]]]
    calls += [[one, full, full] for one in partly] + [[full, one, one] for one in partly]
    calls += [[full, partly[-1], full], [full, full[1:], full[1:]]]
    for example in calls:
        traced = jit_trace(
            lambda q, k, v: fa.scaled_dot_product_attention(q, k, v), inputs(example)
        )
        for other in calls:
            if list(map(len, other)) == list(map(len, example)):
                q, k, v = inputs(other)
                assert_close(traced(q, k, v), (q @ k.mT / 2).softmax(-1) @ v)


@pytest.mark.parametrize("empty", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 3, 0)])
@pytest.mark.torchscript
def test_a_trace_of_empty_input_refuses_any_other(empty):
    traced = jit_trace(lambda x: fa.scaled_dot_product_attention(x, x, x), randn(*empty))
    assert traced(randn(*empty)).shape == empty
    with pytest.raises(RuntimeError, match="was 0 in the traced example"):
        traced(randn(2, 2, 3, 4))


@pytest.mark.torchscript
def test_a_trace_refuses_a_head_dim_of_zero():
    def attend(x, values):
        return fa.scaled_dot_product_attention(x, x, values)

    values = randn(2, 2, 3, 4)
    with pytest.raises(RuntimeError, match="head dim of q must not be 0"):
        jit_trace(attend, (values.cos(), values))(randn(2, 2, 3, 0), values)


@pytest.mark.torchscript
def test_a_trace_checks_indices_against_its_present_sizes():
    inputs = OTHER_SIZES[append_to_rows]
    traced = jit_trace(append_to_rows, inputs(4))
    with pytest.raises(RuntimeError, match=r"cache_batch_idx must be .* below 1, got 2"):
        traced(*inputs(1)[:3], T([2]))


@pytest.mark.torchscript
def test_a_trace_checks_the_length_of_its_rotary_tables():
    traced = jit_trace(
        lambda x: apply_rotary_emb(x, COS, SIN, seqlen_offsets=31), randn(2, 1, 2, 4)
    )
    with pytest.raises(RuntimeError, match="index 32 is out of bounds"):
        traced(randn(2, 3, 2, 4))


@pytest.mark.parametrize("tracer", [JIT_TRACE, fx_trace])
def test_a_trace_chooses_its_cache_kernel_when_it_runs(tracer):
    def step(x, cache, lengths):
        return fa.flash_attn_with_kvcache(x, cache[0], cache[1], x, x, cache_seqlens=lengths)

    example = randn(2, 1, 2, 16).half(), randn(2, 2, 8, 2, 16).half(), T([3, 5])
    with simulated_gpu("flash_attn_2") as launches:
        traced = tracer(step, example)
        assert "fwd_kvcache" in launches
    x, cache, lengths = randn(2, 1, 2, 16).half(), randn(2, 2, 8, 2, 16).half(), T([7, 2])
    other_cache = cache.clone()
    assert torch.equal(traced(x, cache, lengths), step(x, other_cache, lengths))
    assert torch.equal(cache, other_cache)


@pytest.mark.parametrize("name", ["softcap", "dropout_p", "causal", "window_size"])
@pytest.mark.torchscript
def test_a_tensor_that_would_become_a_constant_is_refused(name):
    def attend(x, value):
        option = (value, 0) if name == "window_size" else value
        return fa.flash_attn_func(x, x, x, **{name: option})

    with pytest.raises(TypeError, match=f"{name} must be a Python number under"):
        torch.jit.trace(attend, (randn(2, 5, 2, 4), T(0)))


@pytest.mark.torchscript
def test_tracing_a_layer_that_torch_would_not_fuse():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return fa.scaled_dot_product_attention(super().forward(x), x, x)

    layer, x = Layer(4, 4), torch.randn(2, 5, 4)
    torch.testing.assert_close(torch.jit.trace(layer, x)(2 * x), layer(2 * x))
