"""generate_batch, which packs its requests and runs the model in a thread of its own."""

import threading

import pytest
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

import flash_attn_func as fa
from flash_attn_func._backends import selection
from flash_attn_func.integrations._transformers.attention import attention_forward
from tests.support.models import model_pair

# The longest is cut into chunks, and the last shares a page with it.
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7], [2], [7, 1, 8, 2, 8], [3, 1, 4, 1, 5, 11]]


@pytest.fixture
def passes(monkeypatch):
    """Those that reach a kernel from any other thread."""
    seen, run = [], selection.run_on_best

    def watched(problem):
        if threading.current_thread() is not threading.main_thread():
            seen.append(problem)
        return run(problem)

    monkeypatch.setattr(selection, "run_on_best", watched)
    monkeypatch.setattr("gc.collect", lambda: 0)  # which takes longer than the generation
    return seen


def generated(model, **options):
    sizes = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 8, "max_requests_per_batch": 3}
    results = model.generate_batch(
        PROMPTS,
        GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(return_logprobs=True, **sizes, **options),
    ).values()
    assert [result.error for result in results] == [None] * len(PROMPTS)
    return [result.generated_tokens for result in results], [x.logprobs for x in results]


def assert_same(found, expected):
    assert found[0] == expected[0]
    torch.testing.assert_close(torch.tensor(found[1]), torch.tensor(expected[1]))


@pytest.mark.parametrize("name", ["llama", "qwen2", "mistral", "gpt2"])
def test_the_tokens_are_those_of_sdpa(name, passes):
    ours, theirs = model_pair(name)
    theirs.set_attn_implementation("sdpa")
    expected = generated(theirs)
    assert not passes
    assert_same(generated(ours), expected)
    assert any(problem.packed for problem in passes)
    assert ours.config._attn_implementation == "func_attention"


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_softcap_and_sinks_which_sdpa_lacks(name, passes):
    ours, eager = model_pair(name)
    for prompt, tokens, logprobs in zip(PROMPTS, *generated(ours), strict=True):
        logits = eager(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        best = logits.detach().log_softmax(-1).max(-1)
        assert_same((tokens, logprobs), (best.indices.tolist(), best.values.tolist()))
    assert passes


def test_steps_that_are_padded_for_a_compiler(passes, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    ours, _ = model_pair("qwen2")
    padded = {"varlen_compile_config": CompileConfig(), "kv_padding_interval_size": 16}
    assert_same(generated(ours, **padded), generated(ours))
    assert any(int(x.layout.cu_seqlens_q[0, -1]) < x.q.shape[1] for x in passes if x.packed)


def test_a_model_that_was_taken_over(passes):
    _, model = model_pair("llama")
    model.set_attn_implementation("sdpa")
    expected = generated(model)
    assert_same(generated(fa.replace_sdpa(model)), expected)
    assert passes


@pytest.mark.parametrize("is_training", [False, True])
def test_dropout_applies_in_training(is_training):
    x, offsets = torch.ones(1, 2, 8, 4), torch.tensor([0, 8], dtype=torch.int32)
    step = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "read_index": []}
    step |= {"max_length_q": 8, "max_length_k": 8}
    out, _ = attention_forward(torch.nn.Module().train(is_training), x, x, x, dropout=0.5, **step)
    assert torch.allclose(out, torch.ones_like(out)) != is_training


def test_a_model_that_needs_a_mask_is_refused():
    with pytest.raises(ValueError, match="cannot batch DogeForCausalLM continuously"):
        generated(model_pair("doge")[0])


def test_a_layer_that_has_not_gathered_its_keys_is_refused():
    x, offsets = torch.zeros(1, 2, 3, 4), torch.tensor([0, 3], dtype=torch.int32)
    step = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": {"full_attention": offsets}}
    with pytest.raises(NotImplementedError, match="does not update the paged cache"):
        attention_forward(torch.nn.Module(), x, x, x, read_index=[], **step)
