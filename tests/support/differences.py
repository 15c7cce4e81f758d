"""Derivatives of a scalar function in any order of modes, and central differences to judge them.

An order names its derivatives, outermost first: F is `jvp`, R is `torch.func.grad`, A is
`torch.autograd.grad`, B is that without a graph, and D is `torch.autograd.forward_ad`. Two more run
a backward pass under vmap, which has rules of its own: J is `jacrev`, and V is `vmap(grad)`.
"""

from itertools import product

import torch
from torch import func
from torch.autograd import forward_ad

SECOND_ORDERS = ["FF", "RF", "FR", "RR"]
THIRD_ORDERS = ["".join(modes) for modes in product("FR", repeat=3)]
WITH_AUTOGRAD = ["A", "AA", "AAA", "AF", "AR", "AAR", "AFR", "D", "AD", "DA", "DB"]
WITH_VMAP_INSIDE = ["FJ", "RJ", "AJ", "FV", "RV", "AV", "JJ", "JFJ"]
STEP = 1e-6


def _along(mode, function, direction):
    def by_autograd(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        value = function(x)
        return (torch.autograd.grad(value, x, create_graph=mode == "A")[0] * direction).sum()

    def by_dual_numbers(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent

    return {
        "F": lambda x: func.jvp(function, (x,), (direction,))[1],
        "R": lambda x: (func.grad(function)(x) * direction).sum(),
        "J": lambda x: (func.jacrev(function)(x) * direction).sum(),
        "V": lambda x: (func.vmap(func.grad(function))(torch.stack([x, x])) * direction).sum() / 2,
        "A": by_autograd,
        "B": by_autograd,
        "D": by_dual_numbers,
    }[mode]


def derivative(function, order, directions):
    """The innermost derivative takes the first direction."""
    for mode, direction in zip(reversed(order), directions, strict=False):
        function = _along(mode, function, direction)
    return function


def central_difference(function, x, direction):
    ahead, behind = (function(x + step * direction) for step in (STEP, -STEP))
    return ((ahead - behind) / (2 * STEP)).detach()


def directions_for(x):
    generator = torch.Generator().manual_seed(1)
    return torch.randn((3, *x.shape), generator=generator, dtype=x.dtype).unbind()


def by_differences(function, x, directions, depth):
    """Differences of the function for the first derivative, and of reverse mode for later ones.

    Each is exact if the one before it is, so check the lower orders too.
    """
    return central_difference(
        derivative(function, "R" * (depth - 1), directions), x, directions[depth - 1]
    )


def wrong_orders(function, x, orders):
    """Each order that differs from central differences, with both values."""
    directions = directions_for(x)
    depth = max(map(len, orders))
    orders = dict.fromkeys([*("R" * lower for lower in range(1, depth)), *orders])
    expected = [by_differences(function, x, directions, d) for d in range(1, depth + 1)]
    found = {order: derivative(function, order, directions)(x).detach() for order in orders}
    return {
        order: (float(value), float(expected[len(order) - 1]))
        for order, value in found.items()
        if not torch.isclose(value, expected[len(order) - 1], rtol=1e-5, atol=1e-6)
    }
