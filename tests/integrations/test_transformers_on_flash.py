"""Padded batches of transformers models reach the flash kernels, here simulated."""

import pytest
import torch
from transformers.masking_utils import create_bidirectional_mask

from tests.simulators import simulated_gpu
from tests.support.models import assert_matches, model_pair, padded_tokens


def with_holes():
    inputs = padded_tokens("right")
    inputs["attention_mask"][:, 1] = 0
    return inputs


def logits_and_gradients(model, inputs):
    logits = model(**inputs).logits.float()  # the padded positions too
    return logits, torch.autograd.grad(logits.sin().sum(), model.get_input_embeddings().weight)[0]


@pytest.mark.parametrize("padding", ["left", "right", "holes"])
@pytest.mark.parametrize("name", ["llama", "mistral", "bert", "modernbert"])
def test_every_position_matches_the_dense_problem(name, padding):
    model = model_pair(name, initializer_range=0.1)[0]
    inputs = with_holes() if padding == "holes" else padded_tokens(padding)
    expected = logits_and_gradients(model, inputs)
    with simulated_gpu("aten_flash") as launches:
        actual = logits_and_gradients(model.half(), inputs)
    assert set(launches) == {"varlen_fwd", "varlen_bwd"}
    for ours, in_float32 in zip(actual, expected, strict=True):
        assert_matches(ours.float(), in_float32, tolerance=1e-2)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_float32_weights_under_autocast(name):
    model, inputs = model_pair(name, initializer_range=0.1)[0].float(), padded_tokens("right")
    expected = logits_and_gradients(model, inputs)
    with simulated_gpu("aten_flash") as launches:
        mixed = torch.autocast("cpu", torch.float16)(model)
        mixed.get_input_embeddings = model.get_input_embeddings
        actual = logits_and_gradients(mixed, inputs)
    assert set(launches) == {"varlen_fwd", "varlen_bwd"}
    for ours, in_float32 in zip(actual, expected, strict=True):
        assert_matches(ours, in_float32, tolerance=1e-2)


@pytest.mark.filterwarnings("ignore:.*has no effect on XGLMModel")
@pytest.mark.parametrize(("name", "dtype"), [("bert", torch.bool), ("xglm", torch.float16)])
def test_only_a_model_that_expects_bools_gets_them(name, dtype):
    config, states = model_pair(name)[0].config, torch.empty(3, 11, 0, dtype=torch.float16)
    padding = padded_tokens("right")["attention_mask"]
    assert create_bidirectional_mask(config, states, padding).dtype is dtype


@pytest.mark.skipif(torch.__version__ < "2.7", reason="transformers' decorators break the graph")
def test_compiled():
    model, inputs = model_pair("bert", num_hidden_layers=1)[0].half(), padded_tokens("right")
    torch.compiler.reset()
    with simulated_gpu("aten_flash") as launches, torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)(**inputs).logits
        assert set(launches) == {"varlen_fwd"}
        assert torch.equal(compiled, model(**inputs).logits)
