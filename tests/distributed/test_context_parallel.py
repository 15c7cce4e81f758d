"""Attention inside torch's `context_parallel`, against one process."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import func, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options
from torch.nn.attention.bias import causal_upper_left
from torch.utils.checkpoint import CheckpointError, checkpoint

import flash_attn_func as fa
from flash_attn_func.integrations.transformers import register
from tests.support.compare import assert_accurate, curvatures, gradients, outputs, probes, tangents
from tests.support.models import VOCABULARY, assert_matches, model_pair, parameters_of
from tests.support.tools import randn

from .helpers import assert_all_accurate, mesh_of, summed_over_ranks
from .ranks import on_ranks

LENGTH = 12
either_order = pytest.mark.parametrize("is_balanced", [True, False])


@contextmanager
def own_tokens(is_balanced, length=LENGTH, mesh=None):
    """Opens the block, and gives the positions that it deals to this rank."""
    positions = torch.arange(length)[None]
    with mock.patch.object(_cp_options, "enable_load_balance", is_balanced):
        block = context_parallel(mesh or mesh_of(), buffers=[positions], buffer_seq_dims=[1])
        block.__enter__()
        try:
            yield positions[0].clone()
        finally:  # torch 2.6's block stays open after an exception, as ends a checkpoint's rerun
            block.__exit__(None, None, None)


def by_torch(*args, **kwargs):
    with fa.replace_sdpa():
        return F.scaled_dot_product_attention(*args, **kwargs)


@on_ranks(2, 3)
@either_order
@pytest.mark.parametrize("sdpa", [by_torch, fa.scaled_dot_product_attention], ids=["torch", "ours"])
def test_sdpa_attends_to_the_whole_sequence(is_balanced, sdpa):
    tensors = tuple(randn(2, heads, LENGTH, 4) for heads in (4, 2, 2))
    real, weights = torch.rand(2, 1, 1, LENGTH) < 0.8, randn(2, 4, LENGTH, 4)

    def whole_loss(*tensors):
        q, k, v = (x.transpose(1, 2) for x in tensors)
        out = fa.reference.flash_attn_func(q, k, v, causal=True, attn_mask=real).transpose(1, 2)
        return ((out * weights).sin().sum(),)

    for derivative in (outputs, gradients, tangents, curvatures):
        with own_tokens(is_balanced) as own:

            def own_loss(*tensors, own=own):
                slices = (x[:, :, own] for x in tensors)
                out = sdpa(*slices, real[..., own], is_causal=True, enable_gqa=True)
                return ((out * weights[:, :, own]).sin().sum(),)

            shares = derivative(own_loss, tensors)
        assert_all_accurate(tuple(map(summed_over_ranks, shares)), derivative(whole_loss, tensors))


@on_ranks(2)
def test_a_compiled_call_follows_the_block():
    x = randn(1, 2, LENGTH, 4)
    attend = torch.compile(
        lambda x: fa.scaled_dot_product_attention(x, x, x, is_causal=True), backend="eager"
    )
    attend(x[:, :, : LENGTH // 2].clone())
    for is_balanced in (True, False):
        with own_tokens(is_balanced) as own:
            actual = attend(x[:, :, own])
        assert_accurate(actual, F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, :, own])


@on_ranks(2)
def test_what_cannot_be_known_is_refused():
    x, mask = randn(1, 2, LENGTH // 2, 4), randn(1, 1, LENGTH, LENGTH)
    sharded = DTensor.from_local(x, mesh_of(), [Shard(2)])
    with own_tokens(is_balanced=True) as own:
        with pytest.raises(ValueError, match="says nothing of the other ranks' keys"):
            by_torch(x, x, x, mask[..., own, :][..., own])
        with pytest.raises(ValueError, match="order of the keys in attn_mask"):
            by_torch(x, x, x, mask[..., own, :])
        with pytest.raises(ValueError, match="order of q's tokens cannot be known"):
            fa.flash_attn_func(*[sharded.transpose(1, 2)] * 3, causal=True)
    whole = sharded.full_tensor()
    with own_tokens(is_balanced=False) as own:
        actual = by_torch(x, x, x, mask[..., own, :])
    assert_accurate(actual, F.scaled_dot_product_attention(whole, whole, whole, mask)[:, :, own])


@on_ranks(2)
@pytest.mark.parametrize("sdpa", [by_torch, fa.scaled_dot_product_attention], ids=["torch", "ours"])
def test_a_call_that_one_rank_refuses_raises_on_all(sdpa):
    x, is_last = randn(1, 2, LENGTH // 2, 4), dist.get_rank() == 1
    mask = torch.ones(1, 1, LENGTH // 2, LENGTH // 2, dtype=torch.bool)
    with own_tokens(is_balanced=False):
        with pytest.raises(ValueError, match="says nothing of the other ranks' keys"):
            sdpa(x, x, x, mask if is_last else None)
        with pytest.raises(ValueError, match="must make the same calls"):
            sdpa(x, x, x, mask[:, :, :1] if is_last else None)
        with pytest.raises(ValueError, match="must have shape"):
            sdpa(*[x[0] if is_last else x] * 3)
        # In torch 2.6, the wrapper refuses it first.
        with pytest.raises((ValueError, NotImplementedError), match="CausalBias"):
            sdpa(x, x, x, causal_upper_left(LENGTH, LENGTH))


@on_ranks(3)
def test_a_mesh_whose_ranks_are_out_of_order_is_refused():
    x = randn(1, 2, LENGTH // 3, 4)
    block = own_tokens(is_balanced=True, mesh=DeviceMesh("cpu", [0, 2, 1]))
    with block, pytest.raises(ValueError, match="mesh must rise"):
        fa.scaled_dot_product_attention(x, x, x, is_causal=True)


@on_ranks(2)
def test_multi_head_attention_is_whole_or_refused():
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True).double(), randn(2, LENGTH, 8)
    expected = layer(x, x, x)[0]
    with own_tokens(is_balanced=True) as own, fa.replace_sdpa():
        assert_accurate(layer(*[x[:, own]] * 3, need_weights=False)[0], expected[:, own])
        with pytest.raises(NotImplementedError, match="Pass need_weights=False"):
            layer(*[x[:, own]] * 3)


@on_ranks(2)
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_is_right_or_refused_on_either_side_of_the_block(use_reentrant):
    x, rerun = randn(1, 2, LENGTH, 4), partial(checkpoint, use_reentrant=use_reentrant)

    def loss(x):
        return fa.scaled_dot_product_attention(x, x, x, is_causal=True).sin().sum()

    def loss_in_a_block(x):
        with own_tokens(is_balanced=True) as own:
            return loss(x[:, :, own])

    def refused(side):
        if use_reentrant:
            return pytest.raises(RuntimeError, match=f"a checkpoint ran {side} context_parallel")
        return pytest.raises(CheckpointError)

    expected, early = func.grad(loss)(x), rerun(loss, x.requires_grad_())
    with own_tokens(is_balanced=True) as own:
        rerun(partial(rerun, loss), x[:, :, own]).backward()
        assert_accurate(summed_over_ranks(x.grad), expected)
        late = rerun(loss, x[:, :, own])
        with refused("outside"):
            early.backward()
    with refused("inside"):
        late.backward()
    x.grad = None
    rerun(loss_in_a_block, x).backward()
    assert_accurate(summed_over_ranks(x.grad), expected)


def model_inputs(kind):
    inputs = {"input_ids": torch.randint(2, VOCABULARY, (2, LENGTH))}
    inputs["position_ids"] = torch.arange(LENGTH).repeat(2, 1)
    if kind == "packed":
        inputs["position_ids"] %= torch.tensor([[5], [7]])
    if kind == "padded":
        inputs["attention_mask"] = (torch.arange(LENGTH) >= torch.tensor([[0], [4]])).long()
    return inputs


def check_model(ours, eager, inputs, is_balanced, **options):
    weights = (
        randn(2, LENGTH, VOCABULARY) * inputs.get("attention_mask", torch.ones(1, 1))[..., None]
    )
    parameters = parameters_of(eager)
    direction = dict(zip(parameters, probes(parameters.values(), 2), strict=True))

    def results(model, own):
        given = {name: x[:, own] for name, x in inputs.items()} | options

        def logits(parameters):
            return func.functional_call(model, parameters, (), given).logits * weights[:, own]

        out, tangent = func.jvp(logits, (parameters,), (direction,))
        model.zero_grad()
        (model(**given).logits * weights[:, own]).sin().sum().backward()
        return out, tangent, {name: x.grad for name, x in model.named_parameters()}

    with own_tokens(is_balanced) as own:
        out, tangent, shares = results(ours, own)
    expected = results(fa.exact_derivatives(eager), torch.arange(LENGTH))
    assert_matches(out, expected[0][:, own])
    assert_matches(tangent, expected[1][:, own])
    assert_matches({name: summed_over_ranks(x) for name, x in shares.items()}, expected[2])


@on_ranks(2)
@either_order
def test_llama_under_replace_sdpa(is_balanced):
    ours, eager = model_pair("llama")
    ours.set_attn_implementation("sdpa")
    check_model(fa.replace_sdpa(ours), eager, model_inputs("plain"), is_balanced)


@on_ranks(3)
@either_order
def test_llama_by_func_attention_in_a_ring(is_balanced):
    for kind, use_cache in (("plain", True), ("plain", False), ("packed", False), ("padded", True)):
        check_model(*model_pair("llama"), model_inputs(kind), is_balanced, use_cache=use_cache)


@on_ranks(2)
@pytest.mark.parametrize(("name", "kind"), [("gemma2", "packed"), ("bert", "padded")])
def test_other_masks_by_func_attention(name, kind):
    options = {"use_cache": False} if kind == "packed" else {}
    check_model(*model_pair(name), model_inputs(kind), is_balanced=True, **options)


@on_ranks(2)
def test_a_model_call_that_would_be_wrong_is_refused():
    (model, _), inputs = model_pair("llama"), model_inputs("padded")
    with own_tokens(is_balanced=True) as own:
        given = {name: x[:, own] for name, x in inputs.items()}
        with pytest.raises(ValueError, match="needs position_ids"):
            model(given["input_ids"])
        with pytest.raises(ValueError, match="attention_mask must be among the buffers"):
            model(**given | {"attention_mask": inputs["attention_mask"]})
        with pytest.raises(NotImplementedError, match="output_attentions inside context_parallel"):
            model(**given, output_attentions=True)
        del given["attention_mask"]
        with pytest.raises(NotImplementedError, match="filled cache"):
            model(**given, past_key_values=model(**given).past_key_values)
    dist.barrier()


@on_ranks(2)
def test_a_window_that_transformers_drops_is_refused():
    (model, _), inputs = model_pair("mistral", sliding_window=LENGTH - 2), model_inputs("plain")
    model.set_attn_implementation("sdpa")
    refused = pytest.raises(NotImplementedError, match="loses this model's sliding_window of 10")
    with own_tokens(is_balanced=True) as own, refused:
        fa.replace_sdpa(model)(**{name: x[:, own] for name, x in inputs.items()})


@on_ranks(2)
def test_a_decoder_that_takes_no_positions_is_refused():
    register()
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=VOCABULARY, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="func_attention"
    )
    inputs = model_inputs("plain")
    refused = pytest.raises(NotImplementedError, match="as it takes no position_ids")
    with own_tokens(is_balanced=True) as own, refused:
        model(**{name: x[:, own] for name, x in inputs.items()})
