"""Training under DDP and FSDP2 gives the gradients of one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import func, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import flash_attn_func as fa
from flash_attn_func.distributed import sequence_parallel_attn_func
from tests.support.tools import Calls, randn

from .derivatives import DERIVATIVES
from .helpers import (
    FSDP2_ON_CPU,
    Attention,
    assert_all_accurate,
    assert_same_gradients,
    mesh_of,
    own_slice,
)
from .ranks import on_ranks


def with_fsdp2(model):
    for layer in (*model, model):
        fully_shard(layer, mesh=mesh_of())
    return model


WRAPPERS = {"ddp": DistributedDataParallel, "fsdp2": with_fsdp2}
SPLITS = {"batch": (fa.flash_attn_func, 0), "sequence": (sequence_parallel_attn_func, 1)}


@on_ranks(2, 4)
@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp2", marks=FSDP2_ON_CPU)])
@pytest.mark.parametrize("split", SPLITS)
def test_two_training_steps(wrapper, split):
    attention, axis = SPLITS[split]
    single, parallel = (
        nn.Sequential(Attention(function), Attention(function))
        for function in (fa.reference.flash_attn_func, attention)
    )
    parallel.load_state_dict(single.state_dict())
    wrapped = WRAPPERS[wrapper](parallel)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (single, parallel)]
    for _ in range(2):
        x = randn(4, 2 * dist.get_world_size(), 16)
        single(x).sin().mean().backward()
        wrapped(own_slice(x, axis)).sin().mean().backward()
        assert_same_gradients(parallel, single)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@on_ranks(2)
@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp2", marks=FSDP2_ON_CPU)])
@pytest.mark.parametrize("is_taken_over_first", [True, False])
def test_a_model_that_replaces_sdpa(wrapper, is_taken_over_first):
    layers = [nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True) for _ in range(2)]
    single = nn.Sequential(*layers).double()
    parallel = copy.deepcopy(single)
    if is_taken_over_first:
        wrapped = WRAPPERS[wrapper](fa.replace_sdpa(parallel))
    else:
        wrapped = fa.replace_sdpa(WRAPPERS[wrapper](parallel))
    x = randn(4, 3, 8)
    single(x).sin().mean().backward()
    with Calls() as calls:
        wrapped(own_slice(x, 0)).sin().mean().backward()
    assert calls.counts == {"forward": 2, "backward": 2}
    assert_same_gradients(parallel, single)


@on_ranks(2)
@FSDP2_ON_CPU
def test_higher_derivatives_under_fsdp2():
    single = nn.Sequential(Attention(fa.flash_attn_func), Attention(fa.flash_attn_func))
    parallel = fa.exact_derivatives(with_fsdp2(copy.deepcopy(single)))
    x, u = randn(2, 4, 3, 16)
    own = own_slice(x, 0), own_slice(u, 0)

    def train_on_the_tangent(model, x, u):
        out, tangent = func.jvp(model, (x,), (u,))
        (tangent.square().mean() + 0 * out.sum()).backward()

    train_on_the_tangent(single, x, u)
    train_on_the_tangent(parallel, *own)
    assert_same_gradients(parallel, single)
    for name in ("forward_ad under no_grad", "jvp", "Grad", "Jvp(grad)"):
        derivative = DERIVATIVES[name]
        assert_all_accurate(derivative(parallel, *own), own_slice(derivative(single, x, u), 0))
