"""attn_implementation="func_attention" against eager attention."""

import copy

import pytest
import torch
import transformers
from torch import func

from flash_attn_func import reference
from flash_attn_func.integrations._transformers.attention import attention_forward
from flash_attn_func.integrations._transformers.compact_mask import encode
from flash_attn_func.integrations.transformers import packed_attention_mask, register
from tests.support.models import (
    VOCABULARY,
    assert_matches,
    hessian_vector_product,
    looped_gradients,
    loss,
    mapped_gradients,
    model_pair,
    padded_tokens,
    parameters_of,
    real_logits,
)

DECODERS = ["llama", "qwen2", "mistral", "gemma2", "gpt_oss", "gpt2"]
TEXT_MODELS = [*DECODERS, "bert", "t5", "llama4_text", "modernbert"]
PADDINGS = ["left", "right", "none"]
CASES = [(name, side) for name in TEXT_MODELS for side in PADDINGS] + [("vit", "none")]
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 0, 1, 2], [0, 0, 1, 2, 0, 1, 2, 3, 4, 5]])


def inputs_for(name, side):
    if name == "vit":
        return {"pixel_values": torch.randn(3, 3, 6, 6)}
    inputs = padded_tokens(side)
    if name == "t5":
        inputs |= {f"decoder_{key}": x for key, x in padded_tokens(side, (3, 6, 5)).items()}
    return {key: x for key, x in inputs.items() if side != "none" or "mask" not in key}


@pytest.mark.parametrize(("name", "side"), CASES)
def test_logits(name, side):
    ours, eager = model_pair(name)
    inputs = inputs_for(name, side)
    assert_matches(real_logits(ours, {}, inputs), real_logits(eager, {}, inputs))


@pytest.mark.parametrize(("name", "side"), CASES)
def test_per_sample_gradients(name, side):
    ours, eager = model_pair(name)
    inputs, parameters = inputs_for(name, side), parameters_of(eager)
    expected = looped_gradients(eager, parameters, inputs)
    assert_matches(mapped_gradients(ours, parameters, inputs), expected)


@pytest.mark.parametrize(("name", "side"), CASES)
def test_hessian_vector_product(name, side):
    ours, eager = model_pair(name)
    inputs, parameters = inputs_for(name, side), parameters_of(eager)
    expected = hessian_vector_product(eager, parameters, inputs)
    assert_matches(hessian_vector_product(ours, parameters, inputs), expected)


@pytest.mark.parametrize(
    ("name", "part"), [("gpt_oss", "sinks"), ("t5", "relative_attention_bias")]
)
def test_sinks_and_position_bias_learn(name, part):
    inputs, gradients = inputs_for(name, "right"), []
    for model in model_pair(name):
        loss({}, model, inputs).backward()
        gradients.append({key: p.grad for key, p in model.named_parameters() if part in key})
    assert_matches(*gradients)


def test_cross_attention_of_a_decoder():
    ours, eager = model_pair("gpt2", add_cross_attention=True)
    inputs = padded_tokens("left") | {
        "encoder_hidden_states": torch.randn(3, 5, 16),
        "encoder_attention_mask": padded_tokens("right", (2, 5, 3))["attention_mask"],
    }
    parameters = parameters_of(eager)
    expected = looped_gradients(eager, parameters, inputs)
    assert_matches(mapped_gradients(ours, parameters, inputs), expected)


def test_a_decoder_made_bidirectional():
    ours, eager = model_pair("mistral", is_causal=False)
    for inputs in (inputs_for("mistral", "right"), inputs_for("mistral", "none")):
        assert_matches(real_logits(ours, {}, inputs), real_logits(eager, {}, inputs))


def generate(model, inputs, **options):
    result = model.generate(
        **inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(result.logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(9, 5, 2), (2,)], ids=["padded", "shorter than the window"])
@pytest.mark.parametrize("name", [*DECODERS, "t5", "llama4_text"])
def test_generate(name, lengths, cache):
    inputs = padded_tokens("left", lengths)
    assert_matches(*(generate(m, inputs, cache_implementation=cache) for m in model_pair(name)))


def test_beam_search():
    inputs = padded_tokens("left")
    assert_matches(*(generate(model, inputs, num_beams=2) for model in model_pair("gemma2")))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["gemma2", "llama4_text"])
def test_a_prompt_fed_in_pieces(name, cache):
    inputs = padded_tokens("left", (11, 9))
    options = {"cache_implementation": cache, "prefill_chunk_size": 3}
    assert_matches(*(generate(model, inputs, **options) for model in model_pair(name)))


def packed_tokens():
    return {"input_ids": torch.randint(2, VOCABULARY, POSITIONS.shape), "position_ids": POSITIONS}


def separate_logits(model, parameters, input_ids, position_ids):
    """Each sequence of a packed batch, run alone."""
    starts = [i for i, position in enumerate(position_ids.flatten()) if position == 0]
    pieces = input_ids.flatten().tensor_split(starts[1:])
    logits = [real_logits(model, parameters, {"input_ids": piece[None]}) for piece in pieces]
    return torch.cat(logits, 1).view(*input_ids.shape, -1)


@pytest.mark.parametrize("name", [*DECODERS, "llama4_text"])
def test_packing_found_in_position_ids(name):
    ours, eager = model_pair(name)
    inputs = packed_tokens()
    assert_matches(ours(**inputs, use_cache=False).logits, separate_logits(eager, {}, **inputs))


@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
def test_per_sample_gradients_of_packed_rows(name):
    ours, eager = model_pair(name)
    inputs, parameters = packed_tokens(), parameters_of(eager)

    def separate_loss(parameters, *row):
        return separate_logits(eager, parameters, *row).sin().mean()

    rows = [
        func.grad(separate_loss)(parameters, *row) for row in zip(*inputs.values(), strict=True)
    ]
    expected = {key: torch.stack([row[key] for row in rows]) for key in parameters}
    inputs["attention_mask"] = packed_attention_mask(POSITIONS)
    assert_matches(mapped_gradients(ours, parameters, inputs), expected)


def test_a_packed_mask_with_padding_built_under_vmap():
    ours, eager = model_pair("mistral")
    inputs = packed_tokens()
    real = torch.ones_like(POSITIONS)
    real[:, 5] = 0

    def logits(input_ids, position_ids, real):
        mask = packed_attention_mask(position_ids, real)
        return ours(input_ids[None], mask, position_ids[None]).logits[0]

    sequences = (POSITIONS == 0).cumsum(1)
    distance = torch.arange(10)[:, None] - torch.arange(10)
    visible = (sequences[:, :, None] == sequences[:, None]) & real.bool()[:, None]
    visible &= (distance >= 0) & (distance < ours.config.sliding_window)
    expected = eager(**inputs, attention_mask=torch.where(visible, 0.0, -1e9)[:, None]).logits
    assert_matches(func.vmap(logits)(*inputs.values(), real), expected)


def collated(with_offsets=True):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
    return collate([{"input_ids": list(range(2, 2 + length))} for length in (6, 1, 4)])


@pytest.mark.parametrize("with_offsets", [True, False])
@pytest.mark.parametrize("name", [*DECODERS, "llama4_text", "doge", "bert", "modernbert"])
def test_packing_given_by_a_collator(name, with_offsets):
    ours, eager = model_pair(name)
    batch = collated(with_offsets)
    expected = separate_logits(eager, {}, batch["input_ids"], batch["position_ids"])
    variants = [{}]
    if with_offsets or "bert" not in name:
        variants += [{"attention_mask": torch.ones(1, 11)}]
    if name in [*DECODERS, "llama4_text"] or (name == "doge" and not with_offsets):
        static = transformers.StaticCache(config=ours.config, max_cache_len=14)
        variants += [{"use_cache": False}, {"cache": static}]
    for variant in variants:
        assert_matches(ours(**batch, **variant).logits, expected)


@pytest.mark.parametrize("use_cache", [True, False])
def test_per_sample_gradients_of_flattened_rows(use_cache):
    ours, eager = model_pair("mistral", use_cache=use_cache)
    inputs, parameters = packed_tokens(), parameters_of(eager)
    eager.config.use_cache = False
    expected = looped_gradients(eager, parameters, inputs)
    assert_matches(mapped_gradients(ours, parameters, inputs), expected)


def test_packed_rows_stay_apart_in_any_form_of_call():
    ours, eager = model_pair("llama")
    inputs = packed_tokens()
    expected = separate_logits(eager, {}, **inputs)
    for model in (ours, ours.forward, copy.deepcopy(ours)):
        assert_matches(model(**inputs).logits, expected)
    states = ours.model(inputs["input_ids"], None, POSITIONS).last_hidden_state
    assert_matches(ours.lm_head(states), expected)


@pytest.mark.parametrize(
    ("positions", "mask"),
    [
        ([[0, 1, 5, 6, 9]], None),
        ([[0, 0, 0, 1, 2]], [[0, 0, 1, 1, 1]]),
        ([[0, 1, 2, 0, 0]], [[1, 1, 1, 0, 0]]),
        ([[0, 1, 0, 1, 2]], [[[[0.0] * 5] * 5]]),
    ],
    ids=["gaps", "left padding", "right padding", "the caller's own mask"],
)
def test_positions_that_mark_no_packing(positions, mask):
    inputs = {"input_ids": torch.arange(2, 7)[None], "position_ids": torch.tensor(positions)}
    inputs |= {} if mask is None else {"attention_mask": torch.tensor(mask)}
    assert_matches(*(real_logits(model, {}, inputs) for model in model_pair("llama")))


def in_a_graph(model):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=torch.__version__ >= "2.7")


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("form", ["eager", "mapped"])
def test_only_runs_from_one_position_are_texts(form, use_cache):
    ours, eager = model_pair("llama", use_cache=use_cache)
    rows = torch.tensor(
        [[0, 0, 1, 1, 2], [3, 1, 4, 0, 2], [4, 3, 2, 1, 0], [5, 6, 0, 1, 2], [0] * 5]
    )
    ids = torch.arange(2, 7)[None]

    def logits(model, row):
        return model(ids, position_ids=row[None]).logits

    expected = torch.stack([logits(eager, row) for row in rows])
    if form == "mapped":
        assert_matches(func.vmap(lambda row: logits(ours, row))(rows), expected)
    else:
        assert_matches(torch.stack([logits(ours, row) for row in rows]), expected)


def test_a_graph_tells_flattened_rows_from_others():
    ours, eager = model_pair("llama")
    ids, compiled = torch.arange(2, 7)[None], in_a_graph(ours)
    flattened, grouped = torch.tensor([[[0, 1, 0, 1, 2]], [[0, 0, 1, 1, 2]]])
    expected = separate_logits(eager, {}, ids, flattened)
    assert_matches(compiled(ids, position_ids=flattened).logits, expected)
    assert_matches(*(model(ids, position_ids=grouped).logits for model in (compiled, eager)))


def test_the_texts_outlast_a_graph_break():
    ours, eager = model_pair("llama")
    ours.model.embed_tokens.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    inputs = packed_tokens()
    torch.compiler.reset()
    actual = torch.compile(ours, backend="eager")(**inputs).logits
    assert_matches(actual, separate_logits(eager, {}, **inputs))


@pytest.mark.parametrize("positions", [[4, 4, 5, 5], [4, 5, 4, 5]])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_step_over_a_cache_is_not_cut(positions, is_static):
    def step(model):
        ids = torch.arange(2, 6)[None]
        cache = transformers.StaticCache(config=model.config, max_cache_len=9)
        cache = cache if is_static else transformers.DynamicCache(config=model.config)
        model(ids, cache=cache)
        return model(ids, cache=cache, position_ids=torch.tensor([positions])).logits

    assert_matches(*map(step, model_pair("llama")))


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_an_encoder_with_a_mask_is_not_cut(name):
    inputs = collated(with_offsets=False) | {"attention_mask": torch.ones(1, 11)}
    assert_matches(*(model(**inputs).logits for model in model_pair(name)))


def test_an_encoders_batch_of_several_rows_is_not_cut():
    ids, positions = torch.arange(2, 10).view(2, 4), torch.tensor([[0, 1, 0, 1]] * 2)
    assert_matches(*(m(ids, position_ids=positions).logits for m in model_pair("modernbert")))


def test_a_subclass_that_makes_the_positions_itself():
    class Flattening(transformers.GraniteModel):
        def forward(self, ids, lengths):
            positions = torch.cat([torch.arange(length) for length in lengths])[None]
            return super().forward(ids, position_ids=positions)[0]

    register()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.GraniteConfig(num_hidden_layers=1, initializer_range=0.5, **sizes)
    model = Flattening._from_config(config, attn_implementation="func_attention").double()
    ids = torch.arange(2, 9)[None]
    apart = torch.cat([model(text, [text.shape[1]]) for text in ids.split([3, 4], 1)], 1)
    torch.testing.assert_close(model(ids, [3, 4]), apart, rtol=0, atol=1e-5)


def test_cross_attention_is_not_cut():
    ours, eager = model_pair("gpt2", add_cross_attention=True)
    batch = collated(with_offsets=False)
    states = {"encoder_hidden_states": torch.randn(1, 11, ours.config.n_embd, dtype=ours.dtype)}
    texts = batch["input_ids"].split([6, 1, 4], 1)
    expected = torch.cat([eager(text, **states).logits for text in texts], 1)
    assert_matches(ours(**batch, **states).logits, expected)


def test_a_direct_call_of_a_base_models_forward():
    ours, eager = (model.base_model for model in model_pair("modernbert"))
    batch = collated(with_offsets=False)
    expected = torch.cat([eager(text)[0] for text in batch["input_ids"].split([6, 1, 4], 1)], 1)
    assert_matches(ours.forward(batch["input_ids"], None, batch["position_ids"])[0], expected)


@pytest.mark.parametrize("positions", [None, [[0, 1, 2, 3]], [[0, 1, 0, 1]]])
def test_layers_and_losses_get_no_keyword_of_ours(positions):
    def keywords(model):
        seen = []
        model.loss_function = lambda **kwargs: seen.append(set(kwargs))
        model.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(set(kwargs)), with_kwargs=True
        )
        ids = torch.arange(4)[None]
        model(ids, labels=ids, position_ids=positions and torch.tensor(positions))
        return seen

    ours, eager = map(keywords, model_pair("llama"))
    assert len(ours) == 2
    assert ours == eager


ORDINARY_CALLS = {
    "plain": lambda model, ids: model(ids),
    "counted": lambda model, ids: model(ids, position_ids=ids),
    "prefill": lambda model, ids: model.generate(ids + 2, max_new_tokens=1),
}


@pytest.mark.parametrize("call", ORDINARY_CALLS)
def test_an_ordinary_batch_leaves_the_choice_of_kernel_free(monkeypatch, call):
    given = {}
    monkeypatch.setattr(
        "flash_attn_func.integrations._transformers.attention.flash_attn_func",
        lambda q, k, v, **options: given.update(options) or q,
    )
    ORDINARY_CALLS[call](model_pair("llama")[0].bfloat16(), torch.arange(5)[None])
    assert given
    assert "q_segment_ids" not in given
    assert call == "prefill" or "attn_mask" not in given


@pytest.mark.parametrize(
    ("window", "is_causal", "band"),
    [(2, True, (1, 0)), (2, False, (1, 1)), ((2, 1), False, (2, 1)), ((2, 1), True, (2, 0))],
)
def test_a_window_without_a_mask(window, is_causal, band):
    x = torch.randn(1, 6, 2, 4)
    options = {"sliding_window": window, "is_causal": is_causal}
    out, _ = attention_forward(torch.nn.Module(), *[x.transpose(1, 2)] * 3, None, **options)
    assert_matches(out, reference.flash_attn_func(x, x, x, window_size=band))


def test_offsets_over_a_paged_cache_are_refused():
    query, key = torch.randn(1, 2, 2, 4), torch.randn(1, 2, 7, 4)
    offsets = {"cu_seq_lens_q": torch.tensor([0, 1, 2]), "cu_seq_lens_k": torch.tensor([0, 4, 7])}
    with pytest.raises(NotImplementedError, match="paged cache"):
        attention_forward(torch.nn.Module(), query, key, key, is_causal=True, **offsets)


@pytest.mark.parametrize("padding", [None, 0, 3])
@pytest.mark.parametrize("name", ["modernbert", "bert"])
def test_an_encoder_keeps_collated_texts_apart(name, padding):
    ours, eager = model_pair(name)
    batch = collated()
    del batch["labels"]
    expected = separate_logits(eager, {}, batch["input_ids"], batch["position_ids"])
    if padding is not None:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        for key in ("input_ids", "position_ids", "attention_mask"):
            batch[key] = torch.nn.functional.pad(batch[key], (0, padding))
    assert_matches(ours(**batch).logits[:, :11], expected)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["modernbert", "bert", "mistral"])
def test_offsets_that_count_only_the_real_tokens_of_a_padded_batch(name, side):
    ours, eager = model_pair(name)
    real = torch.arange(6) < torch.tensor([[3], [6], [4]])
    real = real.flip(1) if side == "left" else real
    inputs = {"input_ids": torch.randint(2, 12, (3, 6)), "attention_mask": real.long()}
    offsets = torch.tensor([0, 3, 9, 13])
    actual = ours(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert_matches(actual[real], eager(**inputs).logits[real])


def test_cross_attention_follows_the_offsets_of_both_sides():
    query, key = torch.randn(1, 2, 5, 4), torch.randn(1, 2, 7, 4)
    offsets = {"cu_seq_lens_q": torch.tensor([0, 2, 5]), "cu_seq_lens_k": torch.tensor([0, 4, 7])}
    out, _ = attention_forward(torch.nn.Module(), query, key, key, **offsets)
    q, k = query[0].transpose(0, 1), key[0].transpose(0, 1)
    assert_matches(out[0], reference.flash_attn_varlen_func(q, k, k, *offsets.values(), 3, 4))


def test_an_image_encoder_ignores_the_offsets_of_the_text():
    ours, eager = model_pair("vit")
    inputs = inputs_for("vit", "none")
    offsets = {key: value for key, value in collated().items() if key.startswith("cu_seq")}
    assert_matches(ours(**inputs, **offsets).logits, eager(**inputs).logits)


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_window_survives_a_trace_of_a_text_shorter_than_it():
    def attend(x):
        length = x.shape[2]
        mask = encode((1, length, length), "cpu", (4, 0))
        return attention_forward(torch.nn.Module(), x, x, x, mask)[0]

    traced, x = torch.jit.trace(attend, torch.randn(1, 2, 2, 4)), torch.randn(1, 2, 12, 4)
    assert_matches(traced(x), attend(x))


def test_a_packed_mask_refuses_chunked_attention():
    ours, _ = model_pair("llama4_text")
    with pytest.raises(NotImplementedError, match="attention_chunk_size=4"):
        ours(**packed_tokens(), attention_mask=packed_attention_mask(POSITIONS))


def test_a_packed_mask_of_another_length_is_refused():
    ours, _ = model_pair("llama")
    with pytest.raises(ValueError, match="packed_attention_mask for 10 queries and 10 keys"):
        ours(**packed_tokens(), attention_mask=packed_attention_mask(POSITIONS[:, 1:]))


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "t5"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_dense_mask_from_the_caller(name, dtype):
    ours, eager = model_pair(name)
    inputs = {"input_ids": torch.randint(VOCABULARY, (2, 7))}
    if name == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    visible = (torch.rand(2, 1, 7, 7) < 0.5) | torch.eye(7, dtype=torch.bool)
    additive = torch.where(visible, 0.0, torch.finfo().min)
    actual = ours(**inputs, attention_mask=visible if dtype is torch.bool else additive)
    assert_matches(actual.logits, eager(**inputs, attention_mask=additive).logits)


@pytest.mark.filterwarnings("ignore:.*has no effect on XGLMModel")
@pytest.mark.parametrize("name", ["xglm", "doge"])
def test_a_model_that_reads_the_mask_itself_gets_a_dense_one(name):
    ours, eager = model_pair(name)
    inputs = padded_tokens("right")
    assert_matches(ours(**inputs).logits, eager(**inputs).logits)


@pytest.mark.parametrize("argument", ["sinks", "indices", "block_indices", "block_table"])
def test_arguments_that_would_be_ignored_are_refused(argument):
    ours, _ = model_pair("llama")
    with pytest.raises(NotImplementedError, match=f"model's {argument}"):
        ours(**padded_tokens("left"), **{argument: torch.zeros(3)})


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "gpt2", "bert", "t5", "vit"])
def test_attention_weights(name):
    inputs = inputs_for(name, "none" if name == "gemma2" else "right")  # every row has a key

    def weights(model):
        result = model(**inputs, output_attentions=True)
        found = {
            f"{k} {i}": w for k in result if "attentions" in k for i, w in enumerate(result[k])
        }
        slopes = torch.autograd.grad(result[0][:, 0].sin().sum(), list(found.values()))
        return found | {f"slope in {key}": x for key, x in zip(found, slopes, strict=True)}

    ours, eager = map(weights, model_pair(name))
    assert eager
    assert_matches(ours, eager)


def test_a_model_that_drops_the_request_for_weights_warns_in_training():
    with pytest.warns(UserWarning, match=r"output_attentions.*model\.eval"):
        model_pair("gpt2")[0].train()(**padded_tokens("left"), output_attentions=True)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_with_dropout(reentrant):
    inputs, gradients = padded_tokens("right"), []
    for checkpointed in (True, False):
        model = model_pair("gpt2", attn_pdrop=0.4, resid_pdrop=0.0, embd_pdrop=0.0)[0].train()
        if checkpointed:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(1)
        value = loss({}, model, inputs)
        value.backward()
        gradients.append({key: p.grad for key, p in model.named_parameters()})
    assert_matches(*gradients)
    assert value != loss({}, model.eval(), inputs)


def test_autocast():
    ours, eager = model_pair("gemma2")
    inputs = padded_tokens("right")
    exact = real_logits(eager, {}, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(real_logits(model, {}, inputs) - exact).norm() for model in (ours, eager)]
    assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("batch", ["padded", "packed", "packed with a cache"])
def test_compiles_whole(batch):
    ours, eager = model_pair("qwen2", use_cache=batch != "packed")
    eager.config.use_cache = False
    inputs = padded_tokens("right") if batch == "padded" else packed_tokens()
    torch.compiler.reset()
    fullgraph = torch.__version__ >= "2.7"  # transformers' decorators break the graph on 2.6
    compiled = torch.compile(ours, backend="eager", fullgraph=fullgraph)
    real = inputs.get("attention_mask", torch.tensor(1))[..., None]
    assert_matches(compiled(**inputs).logits * real, eager(**inputs).logits * real)


@pytest.fixture(scope="module")
def smollm():
    register()
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="func_attention"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = ["The capital of France is", "Water boils at a temperature of one hundred"]
    return model.requires_grad_(False), dict(tokenizer(texts, padding=True, return_tensors="pt"))


def under_both(model, function):
    for implementation in ("func_attention", "eager"):
        model.set_attn_implementation(implementation)
        yield function()


def test_pretrained_logits(smollm):
    model, inputs = smollm
    assert_matches(*under_both(model, lambda: real_logits(model, {}, inputs)))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_pretrained_generate(smollm, cache):
    model, inputs = smollm
    assert_matches(*under_both(model, lambda: generate(model, inputs, cache_implementation=cache)))


@pytest.mark.parametrize("derivative", [mapped_gradients, hessian_vector_product])
def test_pretrained_derivatives(smollm, derivative):
    model, inputs = smollm
    # The first layer's derivatives pass through the attention of all thirty.
    parameters = {k: p for k, p in parameters_of(model).items() if "layers.0.self_attn" in k}
    assert_matches(*under_both(model, lambda: derivative(model, parameters, inputs)), 1e-3)


@pytest.mark.parametrize("switched_back", [False, True])
def test_a_model_that_does_not_ask_for_us_gets_nothing(switched_back):
    ours, model = model_pair("gpt2")
    if switched_back:
        (model := ours).set_attn_implementation("eager")
    for module in model.modules():
        values = [*vars(module).values(), *module._forward_pre_hooks.values()]
        assert not [x for x in values if "flash_attn_func" in str(getattr(x, "__module__", ""))]
