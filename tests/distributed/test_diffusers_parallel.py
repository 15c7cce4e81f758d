"""An unedited Wan under diffusers' own context parallelism, against one process in float64."""

import copy
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel

import flash_attn_func as fa
from tests.support.tools import randn

from .derivatives import DERIVATIVES, gradient, loss_of
from .helpers import summed_over_ranks
from .ranks import on_ranks

# Wan rounds parts of its own arithmetic to float32, which also limits a central difference.
ROUNDING, STEP, DIFFERENCE_ERROR = 1e-5, 1e-2, 1e-3
CONFIGS = {
    "ulysses": {"ulysses_degree": 2},
    "ulysses, 3 heads": {"ulysses_degree": 2, "ulysses_anything": True},
    "ring": {"ring_degree": 2},
    "both": {"ring_degree": 2, "ulysses_degree": 2},
}


def models(name, before_sharding=lambda model: model):
    import diffusers

    single = diffusers.WanTransformer3DModel(
        num_attention_heads=3 if "3 heads" in name else 4,
        attention_head_dim=6,
        num_layers=2,
        in_channels=2,
        out_channels=2,
        text_dim=4,
        freq_dim=4,
        ffn_dim=4,
        rope_max_seq_len=4,
    ).double()
    parallel = before_sharding(copy.deepcopy(single))
    config = diffusers.ContextParallelConfig(**CONFIGS[name])
    config.mesh = init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    with mock.patch("torch.accelerator.device_count", return_value=1):  # it divides by that
        parallel.enable_parallelism(config=config)
    return parallel, single


def predictors(*models):
    conditions = {"timestep": torch.tensor([0.3, 0.8]).double()}
    conditions["encoder_hidden_states"] = randn(2, 3, 4)
    return [lambda x, model=model: model(x, **conditions, return_dict=False)[0] for model in models]


def latents():
    return randn(2, 2, 2, 4, 2, 2)  # and a direction


def assert_near(actual, expected, tolerance=ROUNDING):
    assert (actual - expected).abs().max() < tolerance * expected.abs().max()


def assert_same_gradients(parallel, single):
    """Each rank has the share of its own tokens."""
    actual = torch.cat([x.grad.flatten() for x in parallel.parameters()])
    expected = torch.cat([x.grad.flatten() for x in single.parameters()])
    assert_near(summed_over_ranks(actual), expected)


def assert_like_one_process(parallel, single, block=lambda f: f):
    ours, theirs = predictors(parallel, single)
    ours, theirs = block(ours), sdpa_kernel(SDPBackend.MATH)(theirs)
    x, u = latents()
    with torch.no_grad():
        assert_near(ours(x), theirs(x))
    for predict in (ours, theirs):
        loss_of(predict)(x).backward()
    assert_same_gradients(parallel, single)

    def difference(f):
        return (f(x + STEP * u) - f(x - STEP * u)) / (2 * STEP)

    assert_near(DERIVATIVES["jvp"](ours, x, u), difference(theirs), DIFFERENCE_ERROR)
    curvature = difference(lambda x: gradient(theirs, x.requires_grad_()))
    for order in ("Jvp(grad)", "Backward twice"):
        actual = summed_over_ranks(DERIVATIVES[order](ours, x, u))
        assert_near(actual, curvature, DIFFERENCE_ERROR)
    assert_near(DERIVATIVES["jvp"](ours, x, u), DERIVATIVES["jvp"](theirs, x, u))


@on_ranks(2)
@pytest.mark.parametrize("name", ["ulysses", "ulysses, 3 heads", "ring"])
def test_output_gradients_jvp_and_hvp(name):
    parallel, single = models(name)
    # diffusers would send the slices' sizes from a GPU, in a build of torch for one.
    with mock.patch("torch.accelerator.current_accelerator", return_value=None):
        assert_like_one_process(fa.replace_sdpa(parallel), single)


@on_ranks(4)
def test_a_ring_around_an_exchange_of_heads_in_a_block():
    assert_like_one_process(*models("both"), fa.replace_sdpa())


@on_ranks(2)
def test_a_checkpointed_model_that_was_taken_over_first():
    parallel, single = models("ulysses", fa.replace_sdpa)
    parallel.enable_gradient_checkpointing()
    x, u = latents()
    ours, theirs = predictors(parallel, fa.replace_sdpa(single))
    for predict in (ours, theirs):
        loss_of(predict)(x).backward()
    assert_same_gradients(parallel, single)
    tangent = DERIVATIVES["forward_ad under no_grad"]
    assert_near(tangent(ours, x, u), tangent(theirs, x, u))


@on_ranks(2)
def test_another_backend_refuses_a_second_derivative():
    from diffusers.models import attention_dispatch as dispatch

    def opaque_kernel(*args, **kwargs):
        return dispatch._native_attention_forward_op(*args, **kwargs)

    config = models("ulysses")[0]._parallel_config
    kernels = {"forward_op": opaque_kernel, "backward_op": dispatch._native_attention_backward_op}

    @fa.exact_derivatives
    def attend(x):
        return dispatch._templated_context_parallel_attention(
            x, x, x, **kernels, _parallel_config=config
        )

    x = randn(1, 2, 2, 4)
    assert gradient(attend, x.clone().requires_grad_()).any()
    with pytest.raises(NotImplementedError, match="does not support create_graph=True"):
        DERIVATIVES["Backward twice"](attend, x, x)
