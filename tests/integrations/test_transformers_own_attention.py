"""transformers models whose layers never call the registered attention function."""

import pytest
import torch
from torch import func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModel, PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaAttention

import flash_attn_func as fa
from flash_attn_func import _warnings, replace_sdpa, scaled_dot_product_attention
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


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("deberta-v2", "DisentangledSelfAttention"),
        ("mpnet", "MPNetSelfAttention"),
        ("mpt", "MptAttention"),
    ],
)
def test_a_model_that_ignores_the_name_warns_once(name, layer):
    build(name, "eager", vocab_size=8, **SIZES)
    with pytest.warns(UserWarning, match=f'no effect on {layer}.*"eager"') as caught:
        _ = [build(name, vocab_size=8, **SIZES) for _ in range(2)]
    assert [w.filename for w in caught if "no effect" in str(w.message)] == [__file__]


@pytest.mark.parametrize("name", [name for name in MODELS if name != "xglm"])
def test_a_model_that_calls_us_does_not_warn(name):
    model_pair(name)
    assert not _warnings.warned


class RewrittenAttention(LlamaAttention):
    def forward(self, hidden_states, *args, **kwargs):
        return (hidden_states @ hidden_states.mT).softmax(-1) @ hidden_states, None


class ExtendedAttention(LlamaAttention):
    def forward(self, *args, **kwargs):
        out, weights = super().forward(*args, **kwargs)
        return out.softmax(-1), weights


class HelpedAttention(RewrittenAttention):
    def forward(self, *args, **kwargs):
        return self.attend(*args, **kwargs)

    def attend(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


class CheckpointedAttention(RewrittenAttention):
    def forward(self, x, **kwargs):
        return checkpoint(lambda x: RewrittenAttention.forward(self, x), x, use_reentrant=False)


class ProjectingAttention(LlamaAttention):
    def forward(self, x, **kwargs):
        x = checkpoint(self.q_proj.forward, x, use_reentrant=False)
        return (x @ x.mT).softmax(-1) @ x, None


class EditedAttention(LlamaAttention):
    def forward(self, x, **kwargs):
        return fa.scaled_dot_product_attention(x, x, x), None


class ImportingAttention(LlamaAttention):
    def forward(self, x, **kwargs):
        return scaled_dot_product_attention(x, x, x), None


Parent = LlamaAttention


class AliasingAttention(Parent):
    def forward(self, *args, **kwargs):
        return Parent.forward(self, *args, **kwargs)[0].softmax(-1), None


@pytest.mark.parametrize("layer", [EditedAttention, ImportingAttention, AliasingAttention])
def test_a_layer_that_reaches_us_by_itself_does_not_warn(layer):
    model = build("llama", "eager", vocab_size=8, **SIZES)
    model.layers[0].self_attn = layer(model.config, 0)
    model.set_attn_implementation("func_attention")
    assert not _warnings.warned


@pytest.mark.parametrize(
    "layer", [RewrittenAttention, HelpedAttention, CheckpointedAttention, ProjectingAttention]
)
def test_a_subclass_of_a_layer_warns_unless_it_calls_the_layer(layer):
    model = build("llama", "eager", vocab_size=8, **SIZES)
    model.layers[0].self_attn = ExtendedAttention(model.config, 0)
    model.layers[1].self_attn = layer(model.config, 1)
    with pytest.warns(UserWarning, match=f"no effect on {layer.__name__}") as caught:
        model.set_attn_implementation("func_attention")
    assert not any("ExtendedAttention" in str(warning.message) for warning in caught)


def test_pooling_with_one_query_does_not_warn():
    assert isinstance(build("siglip_vision_model", **IMAGES).head.attention, torch.nn.Module)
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
    with pytest.warns(UserWarning, match=r'SamVisionSdpaAttention.*"sdpa".*replace_sdpa'):
        model.set_attn_implementation("func_attention")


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
