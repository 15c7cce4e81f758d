"""Tiny transformers models, and their derivatives under each attention implementation."""

import torch
import transformers
from torch import func

from flash_attn_func.integrations.transformers import register

VOCABULARY = 23
WINDOW = 4

_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
_ENCODER |= {"num_attention_heads": 4, "initializer_range": 0.3}
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_DECODER = _ENCODER | _TEXT | {"num_key_value_heads": 2, "head_dim": 4}
_SLIDING = _DECODER | {"sliding_window": WINDOW}
_CAUSAL = transformers.AutoModelForCausalLM

# name: (auto class, options of the config)
MODELS = {
    "llama": (_CAUSAL, _DECODER),
    "qwen2": (_CAUSAL, _SLIDING | {"use_sliding_window": True, "max_window_layers": 1}),
    "mistral": (_CAUSAL, _SLIDING),
    "gemma2": (_CAUSAL, _SLIDING | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 3}),
    "gpt_oss": (_CAUSAL, _SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "gpt2": (
        _CAUSAL,
        _ENCODER | _TEXT | {"pad_token_id": None, "scale_attn_by_inverse_layer_idx": True},
    ),
    "bert": (transformers.AutoModelForMaskedLM, _ENCODER | _TEXT),
    "vit": (
        transformers.AutoModelForImageClassification,
        _ENCODER | {"image_size": 6, "patch_size": 2, "num_labels": 3},
    ),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        _TEXT
        | {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 1},
    ),
    "llama4_text": (
        _CAUSAL,
        _DECODER
        | {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0]}
        | {"moe_layers": [], "intermediate_size_mlp": 16},
    ),
    "modernbert": (
        transformers.AutoModelForMaskedLM,
        _ENCODER | _TEXT | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "doge": (_CAUSAL, _DECODER),
    "xglm": (
        _CAUSAL,
        _TEXT | {"d_model": 16, "ffn_dim": 16, "num_layers": 1, "attention_heads": 4},
    ),
}


def model_pair(name, **changes):
    """The same weights under our attention and under eager attention, in evaluation mode."""
    register()
    auto_class, options = MODELS[name]

    def build(implementation):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **(options | changes))
        # The other ways to run the experts branch on the routing, or lack forward mode.
        experts = {"experts_implementation": "batched_mm"} if name == "gpt_oss" else {}
        return auto_class.from_config(config, attn_implementation=implementation, **experts).eval()

    return build("func_attention"), build("eager")


def padded_tokens(side, lengths=(11, 7, 2), vocabulary=VOCABULARY):
    """input_ids and an attention_mask that pads on the "left" or the "right"."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(2, vocabulary, mask.shape) * mask, "attention_mask": mask}


def real_logits(model, parameters, inputs):
    """The logits, zeroed at padding, where a query may have no key to see."""
    logits = func.functional_call(model, parameters, (), inputs).logits
    mask = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    return logits if mask is None or mask.dim() != 2 else logits * mask[..., None]


def loss(parameters, model, inputs):
    return real_logits(model, parameters, inputs).sin().mean()


def parameters_of(model):
    return {name: tensor.detach() for name, tensor in model.named_parameters()}


def _sample_gradient(parameters, model, sample):
    return func.grad(loss)(parameters, model, {name: x[None] for name, x in sample.items()})


def mapped_gradients(model, parameters, inputs):
    return func.vmap(lambda sample: _sample_gradient(parameters, model, sample))(inputs)


def looped_gradients(model, parameters, inputs):
    samples = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    gradients = [_sample_gradient(parameters, model, sample) for sample in samples]
    return {name: torch.stack([gradient[name] for gradient in gradients]) for name in parameters}


def hessian_vector_product(model, parameters, inputs):
    torch.manual_seed(1)
    direction = {name: torch.randn_like(tensor) for name, tensor in parameters.items()}
    return func.jvp(lambda p: func.grad(loss)(p, model, inputs), (parameters,), (direction,))[1]


def assert_matches(actual, expected, tolerance=1e-4):
    """Tensors or dicts of them, to a share of the largest expected value."""
    tensors = expected.values() if isinstance(expected, dict) else [expected]
    size = max(float(tensor.detach().abs().max()) for tensor in tensors)
    assert size > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * size)
