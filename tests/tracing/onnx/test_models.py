"""Models export as they stand, or are refused with a reason."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func import flash_attn_3_interface as fa3
from flash_attn_func.bert_padding import pad_input, unpad_input
from flash_attn_func.layers.rotary import RotaryEmbedding, apply_rotary_emb

from ...support.models import model_pair, padded_tokens
from .exporting import EXPORTERS, EXPORTS_EVERYTHING, exported, session_of

SEQUENCES = {0: "batch", 1: "length"}
each_exporter = pytest.mark.parametrize("exporter", EXPORTERS[: 2 if EXPORTS_EVERYTHING else 1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, 24)

    def forward(self, x):
        qkv = self.project(x).unflatten(-1, (3, 2, 4))
        return fa.flash_attn_qkvpacked_func(qkv, 0.1 * self.training, causal=True)


class Holding(nn.Module):
    """Calls `function(module, tensors)`, with the module's parameters as its own."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, tensors):
        return self.function(self.module, tensors)


def test_lengths_stay_dynamic_after_unflatten():
    model = Holding(Attention(), lambda layer, tensors: layer(tensors["x"]))
    run = exported("torchscript", model, {"x": torch.randn(2, 5, 6)}, {"x": SEQUENCES})
    for x in (torch.randn(3, 9, 6), torch.randn(1, 1, 6)):
        assert_close(run({"x": x}), [model({"x": x})])


def test_no_size_is_frozen_by_an_unflatten_before_the_call():
    """A frozen size would broadcast against a size of 1, and give a wrong result in silence."""

    def calls(tensors):
        x = tensors["x"].unflatten(-1, (2, 4))
        heads_first = [x.transpose(1, 2)] * 3
        return [
            fa.flash_attn_func(x, x, x, alibi_slopes=torch.ones(2)),
            fa.scaled_dot_product_attention(*heads_first, x[:, None, None, :, 0, 0]),
            fa.flash_attn_with_kvcache(
                x, x, x, causal=True, cache_leftpad=(x[:, 0, 0, 0] > 0).int()
            ),
            fa3.flash_attn_varlen_func(x, x, x, None, None, None, None, attention_chunk=2),
            RotaryEmbedding(4)(torch.stack([x, x, x], 2)),
        ]

    run = exported("torchscript", calls, {"x": torch.randn(2, 4, 8)}, {"x": SEQUENCES})
    for x in (torch.randn(1, 5, 8), torch.randn(3, 1, 8)):
        assert_close(run({"x": x}), calls({"x": x}))


def test_an_export_without_dynamic_axes_keeps_its_sizes_constant():
    model = Holding(Attention(), lambda layer, tensors: layer(tensors["x"]).unfold(1, 2, 2))
    tensors = {"x": torch.randn(2, 4, 6)}
    assert_close(exported("torchscript", model, tensors)(tensors), [model(tensors)])


class WithSinks(nn.Module):
    def forward(self, x):
        return fa.flash_attn_func(x, x, x, causal=True, sinks=[0.0, 20.0, 200.0], return_lse=True)


def test_a_program_from_torch_export():
    model, x = WithSinks().eval(), torch.randn(2, 9, 3, 4)
    program = torch.export.export(model, (x.cos(),), strict=False)
    assert torch.ops.flash_attn_func.any_pass.default in [n.target for n in program.graph.nodes]
    run = session_of(torch.onnx.export(program, (), dynamo=True, verbose=False).model_proto)
    assert_close(run({"x": x}), model(x))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older exporters pin every size of 1")
def test_grouped_heads_from_an_example_of_one_row():
    def attend(x):
        return fa.scaled_dot_product_attention(x["q"], x["k"], x["k"], enable_gqa=True)

    example, tensors = (
        {"q": torch.randn(n, 4, 3, 2), "k": torch.randn(n, 2, 5, 2)} for n in (1, 3)
    )
    run = exported("dynamo", attend, example, {"q": {0: "batch"}, "k": {0: "batch"}})
    assert_close(run(tensors), [attend(tensors)])


def test_weights_from_an_example_of_one_query():
    def weights(x):
        return fa.attention_weights(x["q"], x["q"], -1, attn_mask=x["bias"])

    example, tensors = ({"q": torch.randn(1, n, 2, 4), "bias": torch.randn(n, n)} for n in (1, 5))
    axes = {"q": {1: "length"}, "bias": {0: "length", 1: "length"}}
    assert_close(exported("torchscript", weights, example, axes)(tensors), [weights(tensors)])


@each_exporter
def test_a_torch_layer_under_replace_sdpa(exporter):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    model = Holding(layer, lambda layer, x: layer(x["x"], src_key_padding_mask=x["padding"]))

    def inputs(batch):
        return {
            "x": torch.randn(batch, 5, 8),
            "padding": torch.arange(5) > torch.arange(batch)[:, None],
        }

    with fa.replace_sdpa():  # torch's layer fixes its length under the TorchScript exporter
        run = exported(exporter, model, inputs(2), {"x": {0: "batch"}, "padding": {0: "batch"}})
    tensors = inputs(4)
    assert_close(run(tensors), [model(tensors)])


@each_exporter
def test_a_transformers_model(exporter):
    def logits(model, tokens):
        return model(**tokens, use_cache=False).logits

    ours, eager = model_pair("gemma2", num_hidden_layers=1)
    example, tokens = padded_tokens("right", (3, 2)), padded_tokens("left")
    run = exported(exporter, Holding(ours, logits), example, dict.fromkeys(example, SEQUENCES))
    real = tokens["attention_mask"].bool()
    assert_close(run(tokens)[0][real], logits(eager, tokens)[real])


@each_exporter
def test_a_block_mask_in_half_precision(exporter):
    def mask_mod(b, h, i, j):
        return (i >= j) & (j != 3)

    blocks = create_block_mask(mask_mod, None, None, 20, 20, device="cpu", BLOCK_SIZE=8)

    def attend(x):
        return fa.flex_attention(x["q"], x["q"], x["q"], block_mask=blocks)

    run = exported(exporter, attend, {"q": torch.randn(2, 2, 20, 4).half()}, {"q": {0: "batch"}})
    q = torch.randn(3, 20, 2, 4).half()
    expected = fa.reference.flash_attn_func(*[q.double()] * 3, mask_mod=mask_mod)
    assert_close(run({"q": q.transpose(1, 2).contiguous()})[0], expected.transpose(1, 2).half())


@each_exporter
def test_unpadding_and_rotary_embeddings(exporter):
    def block(x):
        q, indices, offsets, longest, _ = unpad_input(x["q"], x["real"])
        q = apply_rotary_emb(q, x["table"].cos(), x["table"].sin(), cu_seqlens=offsets)
        out = fa.flash_attn_varlen_func(q, q, q, offsets, offsets, longest, longest)
        out = pad_input(out, indices, *x["real"].shape)
        return apply_rotary_emb(out, x["table"].cos(), x["table"].sin(), interleaved=True)

    def inputs(*lengths):
        real = padded_tokens("left", lengths)["attention_mask"]
        return {"q": torch.randn(*real.shape, 2, 6), "real": real, "table": torch.randn(4096, 2)}

    run = exported(exporter, block, inputs(3, 2), {"q": SEQUENCES, "real": SEQUENCES})
    tensors = inputs(4, 7, 1)
    assert_close(run(tensors), [block(tensors)])


@pytest.mark.parametrize("scale_base", [None, 16])
def test_rotary_tables_that_were_built_before_the_export(scale_base):
    model = Holding(RotaryEmbedding(4, scale_base=scale_base), lambda turn, x: turn(x["qkv"] + 0))
    example, tensors = ({"qkv": torch.randn(2, length, 3, 2, 4)} for length in (1, 9))
    model(example)
    run = exported("torchscript", model, example, {"qkv": SEQUENCES})
    assert_close(run(tensors), [model(tensors)])


def test_a_rotary_module_still_compiles_after_an_export():
    turn, qkv = RotaryEmbedding(4), torch.randn(2, 9, 3, 2, 4)
    exported("torchscript", Holding(turn, lambda turn, x: turn(x["qkv"] + 0)), {"qkv": qkv[:, :3]})
    compiled = torch.compile(turn, fullgraph=True, backend="eager")
    assert_close(compiled(qkv.clone()), RotaryEmbedding(4)(qkv))


def test_two_calls_of_a_rotary_module_share_the_centre_of_their_decay():
    def model():
        module = RotaryEmbedding(4, scale_base=8)
        return Holding(module, lambda turn, x: [turn(x["first"] + 0), turn(x["second"] + 0)])

    example, tensors = (
        {"first": torch.randn(2, length, 3, 2, 4), "second": torch.randn(2, 3, 3, 2, 4)}
        for length in (4, 11)
    )
    run = exported("torchscript", model(), example, {"first": SEQUENCES})
    assert_close(run(tensors), model()(tensors))


REFUSED = {
    "dropout_p must be 0 in an ONNX export, got 0.1": lambda q: fa.flash_attn_func(q, q, q, 0.1),
    "cannot write k and v into the cache": lambda q: fa.flash_attn_with_kvcache(
        q, q.clone(), q.clone(), q, q, cache_seqlens=0
    ),
}


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("reason", REFUSED)
def test_what_has_no_right_graph_is_refused(exporter, reason):
    with pytest.raises(Exception, match=reason):
        exported(exporter, lambda x: REFUSED[reason](x["q"]), {"q": torch.randn(2, 3, 2, 4)})


@pytest.mark.parametrize(("strict", "decomposed"), [(False, False), (True, True)])
def test_a_cache_write_in_a_program_is_refused(strict, decomposed):
    class Decoding(nn.Module):
        def forward(self, q, k_cache, v_cache):
            return fa.flash_attn_with_kvcache(q, k_cache, v_cache, q, q + 1, cache_seqlens=2)

    q, k_cache, v_cache = torch.randn(2, 1, 2, 4), torch.zeros(2, 5, 2, 4), torch.zeros(2, 5, 2, 4)
    program = torch.export.export(Decoding(), (q, k_cache, v_cache), strict=strict)
    program = program.run_decompositions() if decomposed else program
    program.module()(q, k_cache, v_cache)
    assert_close((k_cache[:, 2:3], v_cache[:, 2:3]), (q, q + 1))
    with pytest.raises(Exception, match="cannot write k and v into the cache"):
        torch.onnx.export(program, dynamo=True, verbose=False)


def test_a_derivative_pass_is_refused():
    def tangent(q):
        return torch.func.jvp(lambda q: fa.flash_attn_func(q, q, q), (q,), (q,))[1]

    q = torch.randn(2, 3, 2, 4)
    graph = make_fx(tangent)(q)
    with pytest.raises(NotImplementedError, match="tangent pass cannot be exported to ONNX"):
        exported("torchscript", lambda x: graph(x["q"]), {"q": q})


def test_bits_of_integers_need_the_dynamo_exporter():
    def attend(x):
        return fa.flash_attn_func(*[x["q"]] * 3, mask_mod=lambda b, h, i, j: (i ^ j) < 2)

    with pytest.raises(NotImplementedError, match=r"bitwise xor .* dynamo=True"):
        exported("torchscript", attend, {"q": torch.randn(2, 3, 2, 4)})


@pytest.mark.torchscript
def test_other_tracers_still_get_the_operator_after_an_export():
    model, x = Attention().eval(), torch.randn(2, 5, 6)
    torch.onnx.export(model, (x,), io.BytesIO(), dynamo=False)
    assert "flash_attn_func::any_pass" in str(torch.jit.trace(model, (x,)).graph)


@pytest.mark.torchscript
def test_another_thread_still_gets_the_operator_during_an_export():
    x, graphs = torch.randn(2, 5, 6), []

    def trace_elsewhere(tensors):
        with ThreadPoolExecutor(1) as pool:
            graphs.append(pool.submit(torch.jit.trace, Attention().eval(), x).result().graph)
        return tensors["x"] + 1

    exported("torchscript", trace_elsewhere, {"x": x})
    assert "flash_attn_func::any_pass" in str(graphs[0])
