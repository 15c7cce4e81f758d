"""Kinds of work. Each takes an attention function and Data, and returns what is timed."""

from dataclasses import dataclass, field

import torch
from torch import func


@dataclass
class Data:
    """q, k and v of `shape`, a cotangent and three tangents; the same for every contender."""

    shape: tuple[int, ...]
    device: str
    dtype: torch.dtype
    kv_heads: int | None = None
    qkv: tuple[torch.Tensor, ...] = field(init=False)

    def __post_init__(self):
        generator = torch.Generator().manual_seed(0)
        kv_shape = (*self.shape[:-2], self.kv_heads or self.shape[-2], self.shape[-1])

        def random(*shapes):
            return tuple(
                torch.randn(shape, generator=generator).to(self.device, self.dtype)
                for shape in shapes
            )

        self.qkv = random(self.shape, kv_shape, kv_shape)
        self.tangents = random(self.shape, kv_shape, kv_shape)
        (self.cotangent,) = random(self.shape)


def leaves_of(data):
    return [x.detach().requires_grad_() for x in data.qkv]


def _gradient(attend, data):
    argnums = tuple(range(len(data.qkv)))
    return func.grad(lambda *qkv: (attend(*qkv) * data.cotangent).sum(), argnums)


def forward(attend, data):
    return lambda: (attend(*data.qkv),)


def step(attend, data):
    leaves = leaves_of(data)
    return lambda: torch.autograd.grad(attend(*leaves), leaves, data.cotangent)


def batched_loss_step(attend, data):
    leaves = leaves_of(data)
    return lambda: torch.autograd.grad((attend(*leaves) * data.cotangent).sum(), leaves)


def per_sample_gradients(attend, data):
    def loss(q, k, v, cotangent):
        return (attend(q[None], k[None], v[None])[0] * cotangent).sum()

    mapped = func.vmap(func.grad(loss, argnums=(0, 1, 2)))
    return lambda: mapped(*data.qkv, data.cotangent)


def jvp(attend, data):
    return lambda: func.jvp(attend, data.qkv, data.tangents)


def hvp(attend, data):
    return lambda: func.jvp(_gradient(attend, data), data.qkv, data.tangents)[1]


def squared_hvp(attend, data):
    gradient = func.grad(lambda *qkv: attend(*qkv).square().sum(), argnums=(0, 1, 2))
    return lambda: func.jvp(gradient, data.qkv, data.tangents)[1]


def double_backward(attend, data):
    leaves = leaves_of(data)

    def run():
        gradients = torch.autograd.grad(attend(*leaves), leaves, data.cotangent, create_graph=True)
        return torch.autograd.grad(gradients, leaves, data.tangents)

    return run


def third_derivative(attend, data):
    def second(*qkv):
        return func.jvp(_gradient(attend, data), qkv, data.tangents)[1]

    return lambda: func.jvp(second, data.qkv, data.tangents)[1]


def _directions(tensors, count):
    generator = torch.Generator().manual_seed(1)
    return tuple(torch.randn(count, *x.shape, generator=generator).to(x) for x in tensors)


def _over_directions(function, tensors, count):
    directions = _directions(tensors, count)
    return lambda: func.vmap(function)(directions)


def mapped_jvp(attend, data, count):
    return _over_directions(lambda u: func.jvp(attend, data.qkv, u)[1:], data.qkv, count)


def mapped_vjp(attend, data, count):
    (cotangents,) = _directions([data.cotangent], count)
    return lambda: func.vmap(func.vjp(attend, *data.qkv)[1])(cotangents)


def mapped_hvp(attend, data, count):
    gradient = _gradient(attend, data)
    return _over_directions(lambda u: func.jvp(gradient, data.qkv, u)[1], data.qkv, count)


def mapped_second_jvp(attend, data, count):
    """The second derivative along each direction, which a Laplacian sums."""

    def second(u):
        return func.jvp(lambda *qkv: func.jvp(attend, qkv, u)[1], data.qkv, u)[1:]

    return _over_directions(second, data.qkv, count)


def gradients_over_shared_keys(attend, data, count=64, queries=16):
    """Per-sample gradients in a few queries, over one long context."""
    q, k, v = data.qkv
    (samples,) = _directions([q[:, :queries]], count)
    return lambda: func.vmap(func.grad(lambda q: attend(q, k, v).square().sum()))(samples)
