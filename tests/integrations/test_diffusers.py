"""diffusers' models under replace_sdpa(), against unfused attention in float64."""

import diffusers
import pytest
import torch
from torch import func
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash_attn_func import replace_sdpa
from tests.support.graphs import compiled_in_the_block
from tests.support.tools import Calls, randn

pytestmark = pytest.mark.filterwarnings("error:.*quadratic memory")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 6, "num_layers": 1, "in_channels": 4}


def dit():
    model = diffusers.DiTTransformer2DModel(**HEADS, sample_size=4, num_embeds_ada_norm=3)
    return model, randn(2, 4, 4, 4), {"class_labels": torch.tensor([0, 2])}


def flux():
    model = diffusers.FluxTransformer2DModel(
        **HEADS,
        num_single_layers=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 2),
    )
    conditions = {"encoder_hidden_states": randn(2, 3, 8), "pooled_projections": randn(2, 8)}
    return model, randn(2, 5, 4), conditions | {"img_ids": randn(5, 3), "txt_ids": randn(3, 3)}


def wan():
    model = diffusers.WanTransformer3DModel(
        **HEADS, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=8, rope_max_seq_len=4
    )
    return model, randn(2, 4, 2, 4, 4), {"encoder_hidden_states": randn(2, 3, 8)}


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    text = {"encoder_hidden_states": randn(2, 3, 8)}
    text["encoder_attention_mask"] = torch.tensor([[1, 1, 1], [1, 1, 0]])
    return model, randn(2, 4, 3, 3), text


def denoiser(build):
    """The model, its prediction as a function of the latents, and some latents."""
    torch.manual_seed(0)
    model, latents, conditions = build()
    model = model.double().eval()
    timestep = torch.tensor([0.3, 0.8], dtype=torch.float64)
    return model, lambda x: model(x, timestep=timestep, **conditions).sample, latents


def tangent(predict, x):
    return func.jvp(predict, (x,), (x.cos(),))[1]


def hessian_vector_product(predict, x):
    return tangent(func.grad(lambda x: predict(x).sin().sum()), x)


def penalty_gradient(predict, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(predict(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


# Flux and Wan round parts of their own arithmetic to float32.
MODELS = {dit: 1e-10, unet: 1e-10, flux: 1e-6, wan: 1e-6}


@pytest.mark.parametrize("derivative", [tangent, hessian_vector_product, penalty_gradient])
@pytest.mark.parametrize("build", MODELS)
def test_derivatives_that_torch_lacks(build, derivative):
    _, predict, x = denoiser(build)
    with pytest.raises(RuntimeError, match="scaled_dot_product_flash_attention_for_cpu"):
        derivative(predict, x)
    with sdpa_kernel(SDPBackend.MATH):
        expected = derivative(predict, x)
    with replace_sdpa():
        actual = derivative(predict, x)
    assert (actual - expected).abs().max() < MODELS[build] * expected.abs().max()


def assert_one_graph_with_only_our_attention(predict, x):
    with replace_sdpa(), Calls() as eager:
        expected = predict(x)
    actual, code = compiled_in_the_block(predict, x)
    torch.testing.assert_close(actual, expected)
    assert eager.counts["forward"] > 0
    assert code.count("heads_first_attention(") == eager.counts["forward"]
    assert "scaled_dot_product_attention" not in code


@pytest.mark.parametrize("build", MODELS)
@torch.no_grad()
def test_compiles_to_one_graph(build):
    assert_one_graph_with_only_our_attention(*denoiser(build)[1:])


def test_compiles_to_one_graph_with_checkpointing():
    model, predict, x = denoiser(flux)
    model.enable_gradient_checkpointing()
    assert_one_graph_with_only_our_attention(predict, x)
