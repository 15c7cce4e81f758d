"""Attention inside torch's `context_parallel`, against one process."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import func
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options

import flash_attn_func as fa
from tests.support.compare import assert_accurate, curvatures, gradients, outputs, probes, tangents
from tests.support.models import VOCABULARY, assert_matches, model_pair, parameters_of
from tests.support.tools import randn

from .helpers import assert_all_accurate, mesh_of, summed_over_ranks
from .ranks import on_ranks

LENGTH = 12
either_order = pytest.mark.parametrize("is_balanced", [True, False])


@contextmanager
def own_tokens(is_balanced, length=LENGTH):
    """Opens the block, and gives the positions that it deals to this rank."""
    positions = torch.arange(length)[None]
    with mock.patch.object(_cp_options, "enable_load_balance", is_balanced):
        block = context_parallel(mesh_of(), buffers=[positions], buffer_seq_dims=[1])
        with block:
            yield positions[0].clone()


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
