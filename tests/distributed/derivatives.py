"""Derivatives of `f` at `x` along `u`, outermost first. A name in lower case has the shape of the
output. Any other has that of the input, and differentiates a loss."""

import torch
from torch import func
from torch.autograd import forward_ad


def loss_of(f):
    return lambda x: f(x).sin().sum()


def slope(f, u):
    return lambda x: func.jvp(f, (x,), (u,))[1]


def dual(f, x, u):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, u))).tangent


def gradient(f, x, create_graph=False):
    return torch.autograd.grad(loss_of(f)(x), x, create_graph=create_graph)[0]


def backward_twice(f, x, u):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(gradient(f, x, create_graph=True), x, u)[0]


DERIVATIVES = {
    "jvp": lambda f, x, u: slope(f, u)(x),
    "forward_ad under no_grad": lambda f, x, u: torch.no_grad()(dual)(f, x, u),
    "jvp(jvp)": lambda f, x, u: slope(slope(f, u), u)(x),
    "vmap(jvp)": lambda f, x, u: func.vmap(lambda u: slope(f, u)(x))(torch.stack([u, x])).prod(0),
    "Grad": lambda f, x, u: func.grad(loss_of(f))(x),
    "Vmap(grad)": lambda f, x, u: func.vmap(func.grad(loss_of(f)))(torch.stack([u, x])).prod(0),
    "Jvp(grad)": lambda f, x, u: slope(func.grad(loss_of(f)), u)(x),
    "Grad(jvp)": lambda f, x, u: func.grad(loss_of(slope(f, u)))(x),
    "Backward under forward_ad": lambda f, x, u: dual(
        lambda x: gradient(f, x), x.clone().requires_grad_(), u
    ),
    "Backward twice": backward_twice,
}
