"""transformers models whose layers never call the registered attention function."""

import copy

import pytest
import torch
from torch import func
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaAttention

from flash_attn_func import _warnings, replace_sdpa
from flash_attn_func.integrations.transformers import register
from tests.support.models import MODELS, model_pair

pytestmark = pytest.mark.filterwarnings("error:.*quadratic memory")

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGES = SIZES | {"image_size": 6, "patch_size": 2}
SAM = IMAGES | {"output_channels": 4, "mlp_dim": 8, "window_size": 2, "global_attn_indexes": [1]}
SAM |= {"initializer_range": 0.3}


@pytest.fixture(autouse=True)
def _no_warning_yet(monkeypatch):
    monkeypatch.setattr(_warnings, "warned", set())


def build(name, implementation="func_attention", **options):
    register()
    config = AutoConfig.for_model(name, **options)
    return AutoModel.from_config(config, attn_implementation=implementation).eval()


TOKENS = torch.tensor([[3, 1, 4]])


@pytest.mark.parametrize("name", ["deberta-v2", "mpnet", "mpt"])
def test_a_model_that_ignores_the_name_warns_once(name):
    build(name, "eager", vocab_size=8, **SIZES)(TOKENS)
    models = [build(name, vocab_size=8, **SIZES) for _ in range(2)]
    with pytest.warns(UserWarning, match=f'on {type(models[0]).__name__}.*"eager"') as caught:
        _ = [model(TOKENS) for model in models * 2]
    assert [w.filename for w in caught if "no effect" in str(w.message)] == [__file__]
    assert not models[0]._forward_hooks


@pytest.mark.parametrize("name", [name for name in MODELS if name != "xglm"])
def test_a_model_that_calls_us_does_not_warn(name):
    model, _ = model_pair(name)
    inputs = {"decoder_input_ids": TOKENS} if name == "t5" else {}
    model(torch.randn(1, 3, 6, 6, dtype=model.dtype) if name == "vit" else TOKENS, **inputs)
    assert not _warnings.warned


class MHA(torch.nn.Module):
    def forward(self, hidden_states, **kwargs):
        return (hidden_states @ hidden_states.mT).softmax(-1) @ hidden_states, None


def llama_with(new_layer):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=8, **SIZES))
    for index, block in enumerate(model.model.layers):
        block.self_attn = new_layer(model.config, index)
    register()
    model.set_attn_implementation("func_attention")
    return model.eval()


def test_a_layer_of_any_name_is_noticed_in_the_innermost_model_and_in_a_copy():
    model = copy.deepcopy(llama_with(lambda *_: MHA()))
    with pytest.warns(UserWarning, match="no effect on LlamaModel"):
        model(TOKENS)
    assert len(_warnings.warned) == 1


def test_a_model_that_has_switched_away_does_not_warn():
    model = llama_with(lambda *_: MHA())
    model.set_attn_implementation("eager")
    model(TOKENS)
    assert not _warnings.warned


def test_nor_does_one_whose_config_was_edited():
    model = llama_with(lambda *_: MHA())
    model.config._attn_implementation = "eager"
    model(TOKENS)
    assert not _warnings.warned


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_subclass_that_calls_its_parent_does_not_warn(is_compiled):
    class Extended(LlamaAttention):
        def forward(self, *args, **kwargs):
            out, weights = super().forward(*args, **kwargs)
            return out.softmax(-1), weights

    model = llama_with(Extended)
    for block in model.model.layers if is_compiled else []:
        block.compile(backend="eager")
    model(TOKENS, use_cache=False)
    assert not _warnings.warned


def test_a_part_with_attention_of_its_own_warns_beside_one_that_calls_us():
    text = SIZES | {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
    model = build("clip", text_config=text, vision_config=IMAGES)
    for block in model.vision_model.encoder.layers:
        block.self_attn = MHA()
    with pytest.warns(UserWarning, match="no effect on CLIPVision"):
        model(TOKENS, torch.randn(1, 3, 6, 6))
    assert len(_warnings.warned) == 1


def test_pooling_with_one_query_does_not_warn():
    model = build("siglip_vision_model", **IMAGES)
    assert isinstance(model.head.attention, torch.nn.MultiheadAttention)
    model(torch.randn(1, 3, 6, 6))
    assert not _warnings.warned


def test_registering_again_wraps_nothing_twice():
    register()
    before = PreTrainedModel.post_init
    register()
    assert PreTrainedModel.post_init is before


def test_sam_names_the_remedy():
    with pytest.raises(ValueError, match=r'SamVisionAttention.*"sdpa".*replace_sdpa'):
        build("sam_vision_model", **SAM)
    model = build("sam_vision_model", "sdpa", **SAM)
    model.set_attn_implementation("func_attention")
    with pytest.warns(UserWarning, match=r'no effect on SamVision.*"sdpa".*replace_sdpa'):
        model(torch.randn(1, 3, 6, 6))


def test_the_remedy_for_sam_works():
    model = build("sam_vision_model", "sdpa", **SAM).double()
    x = torch.randn(1, 3, 6, 6, dtype=torch.float64)

    def product():
        gradient = func.grad(lambda x: model(x).last_hidden_state.sin().sum())
        return func.jvp(gradient, (x,), (x.cos(),))[1]

    with sdpa_kernel(SDPBackend.MATH):
        expected = product()
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(replace_sdpa()(product)(), expected)
