"""Tiny, unedited models in float64, each with a loss that is a function of all its parameters."""

import torch
import transformers
from torch import func, nn
from torch.overrides import TorchFunctionMode

from flash_attn_func.integrations.transformers import register

from ..integrations.test_diffusers import dit, flux
from ..support.models import MODELS, VOCABULARY
from ..support.tools import randn

_ONE_LAYER = {"num_hidden_layers": 1}
_SPEECH = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_WHISPER = _SPEECH | {"d_model": 8, "num_mel_bins": 3, "decoder_start_token_id": 1, "init_std": 0.3}
_WHISPER |= {"max_source_positions": 4, "max_target_positions": 8}
_WHISPER |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 8))
}
_WAV2VEC2 = _SPEECH | _ONE_LAYER | {"hidden_size": 8, "intermediate_size": 8}
_WAV2VEC2 |= {"num_attention_heads": 2, "initializer_range": 0.3}
_WAV2VEC2 |= {"conv_dim": (4, 4), "conv_kernel": (3, 2), "conv_stride": (2, 2)}
_WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}


def _tokens(length=5):
    """None is the padding token, whose embedding gets no gradient by design."""
    return torch.randint(3, VOCABULARY, (2, length))


def _text():
    return {"input_ids": _tokens(), "labels": _tokens()}


# name: (auto class, options of the config, inputs)
TRANSFORMERS = {
    "gpt2": (MODELS["gpt2"][0], MODELS["gpt2"][1] | _ONE_LAYER, _text),
    "bert": (MODELS["bert"][0], MODELS["bert"][1] | _ONE_LAYER, _text),
    "llama": (MODELS["llama"][0], MODELS["llama"][1] | _ONE_LAYER, _text),
    "vit": (
        MODELS["vit"][0],
        MODELS["vit"][1] | _ONE_LAYER,
        lambda: {"pixel_values": randn(2, 3, 6, 6), "labels": torch.tensor([0, 2])},
    ),
    "whisper": (
        transformers.AutoModelForSpeechSeq2Seq,
        _WHISPER,
        lambda: {"input_features": randn(2, 3, 8), "labels": _tokens()},
    ),
    "wav2vec2": (
        transformers.AutoModelForCTC,
        _WAV2VEC2,
        lambda: {"input_values": randn(2, 26), "labels": _tokens(2)},
    ),
}
OTHERS = ["dit", "flux", "nn.Transformer"]


def build(name, implementation="sdpa"):
    """The model in evaluation mode, its keyword arguments, and what makes a loss of its result."""
    torch.manual_seed(0)
    if name in TRANSFORMERS:
        register()
        auto_class, options, inputs = TRANSFORMERS[name]
        config = transformers.AutoConfig.for_model(name, **options)
        model = auto_class.from_config(config, attn_implementation=implementation)
        return model.double().eval(), inputs(), lambda result: result.loss
    if name == "nn.Transformer":
        model = nn.Transformer(8, 2, 1, 1, 8, batch_first=True).double().eval()
        inputs, target = {"src": randn(2, 5, 8), "tgt": randn(2, 3, 8)}, randn(2, 3, 8)
        return model, inputs, lambda result: (result - target).square().mean()
    model, latents, conditions = {"dit": dit, "flux": flux}[name]()
    conditions |= {"hidden_states": latents, "timestep": torch.tensor([0.3, 0.8]).double()}
    return (
        model.double().eval(),
        conditions,
        lambda result: (result.sample - latents).square().mean(),
    )


class KeepFloat64(TorchFunctionMode):
    """Llama, Flux and the losses cast to float32, which would drown a difference in rounding."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{k: wide(v) for k, v in (kwargs or {}).items()})


def loss_of_parameters(model, inputs, loss):
    """The loss as a function of one vector, and a point near the model's own parameters."""
    named = dict(model.named_parameters())
    sizes = [p.numel() for p in named.values()]
    origin = torch.cat([p.detach().flatten() for p in named.values()])

    def function(offset):
        parts = (origin + 0.05 * offset).split(sizes)
        parameters = {n: part.view_as(named[n]) for n, part in zip(named, parts, strict=True)}
        with KeepFloat64():
            return loss(func.functional_call(model, parameters, (), inputs))

    return function, torch.randn_like(origin)
