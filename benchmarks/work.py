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


def _leaves(data):
    return [x.detach().requires_grad_() for x in data.qkv]


def _gradient(attend, data):
    return func.grad(lambda *qkv: (attend(*qkv) * data.cotangent).sum(), argnums=(0, 1, 2))


def forward(attend, data):
    return lambda: (attend(*data.qkv),)


def step(attend, data):
    leaves = _leaves(data)
    return lambda: torch.autograd.grad(attend(*leaves), leaves, data.cotangent)


def batched_loss_step(attend, data):
    leaves = _leaves(data)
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


def double_backward(attend, data):
    leaves = _leaves(data)

    def run():
        gradients = torch.autograd.grad(attend(*leaves), leaves, data.cotangent, create_graph=True)
        return torch.autograd.grad(gradients, leaves, data.tangents)

    return run


def third_derivative(attend, data):
    def second(*qkv):
        return func.jvp(_gradient(attend, data), qkv, data.tangents)[1]

    return lambda: func.jvp(second, data.qkv, data.tangents)[1]
