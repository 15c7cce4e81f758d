"""Every rank starts a test with one seed, so all of them make the same whole tensors."""

import functools
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from tests.support.compare import assert_accurate
from tests.support.tools import randn

FSDP2_ON_CPU = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP2 on the CPU"
)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_all_accurate(actual, expected):
    for ours, exact in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert_accurate(ours, exact)


def own_slice(tensor, axis=1):
    return tensor.tensor_split(dist.get_world_size(), axis)[dist.get_rank()]


def summed_over_ranks(tensor):
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def from_every_rank(tensor):
    gathered = tensor.new_empty(dist.get_world_size(), *tensor.shape)
    dist.all_gather(list(gathered), tensor.contiguous())
    return gathered


@functools.cache
def mesh_of(*shape):
    shape = shape or (dist.get_world_size(),)
    names = tuple(f"axis {i}" for i in range(len(shape)))
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def revealing_values(batch, length, heads):
    """With this v, out[b, i, h, j] is the weight of key j, which is zero where it was dropped."""
    return torch.eye(length, dtype=torch.float64)[None, :, None].repeat(batch, 1, heads, 1)


def assert_independent(masks, keep):
    """Masks of n elements that agree no more than chance allows, by five standard deviations."""
    chance = keep**2 + (1 - keep) ** 2
    slack = 5 * 0.5 / masks[0].numel() ** 0.5
    for mask in masks:
        assert abs(mask.double().mean() - keep) < slack
    for first, second in combinations(masks, 2):
        assert abs((first == second).double().mean() - chance) < slack


def whole(tensors):
    return tuple(x.full_tensor() if isinstance(x, DTensor) else x for x in as_tuple(tensors))


class Attention(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16).double() for _ in range(4))
        self.sinks = nn.Parameter(randn(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (4, 4)) for layer in (self.q, self.k, self.v))
        return self.out(self.attention(q, k, v, causal=True, sinks=self.sinks).flatten(-2))


def assert_same_gradients(parallel, single):
    for name, parameter in parallel.named_parameters():
        assert_accurate(*whole(parameter.grad), single.get_parameter(name).grad)
