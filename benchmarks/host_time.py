"""Our time on the host, with the kernel removed, beside the least that any such library needs.

That floor is a pair of split-form Functions that compute nothing. It takes two, since a kernel in
a derivative rule must also sit inside a Function to be given plain tensors.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import func

import flash_attn_func as fa
from flash_attn_func._backends import registry, selection
from flash_attn_func._problem import new_results_as_wanted

from . import timing

SHAPE = (1, 2, 8, 16)
TARGET = 1.25
_FUNCTIONS = {"flash_attn_func": fa.flash_attn_func, "the drop-in": fa.scaled_dot_product_attention}


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(q, k, v):
        return torch.empty_like(q), q.new_empty(q.shape[:-1])

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*inputs, *output)
        ctx.save_for_forward(*inputs, *output)

    @staticmethod
    def backward(ctx, dout, _):
        return _EmptyDerivative.apply(3, *ctx.saved_tensors, dout)

    @staticmethod
    def jvp(ctx, *tangents):
        return *_EmptyDerivative.apply(1, *ctx.saved_tensors, *tangents), None


class _EmptyDerivative(torch.autograd.Function):
    @staticmethod
    def forward(results, *tensors):
        return tuple(torch.empty_like(tensors[0]) for _ in range(results))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.results, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def jvp(ctx, _, *tangents):
        moving = [tangent for tangent in tangents if tangent is not None]
        return _EmptyDerivative.apply(ctx.results, *ctx.saved_tensors, *moving)


def _empty(q, k, v):
    return _Empty.apply(q, k, v)[0]


@contextmanager
def without_kernels():
    """The back end is still chosen, but it only allocates its results."""
    backend = selection.load(registry.AUTOMATIC["cpu"][0])
    with (
        mock.patch.object(backend, "run", new_results_as_wanted),
        mock.patch.object(backend, "passes", selection.load("tiled").passes),
    ):
        yield


def _transforms(attend, qkv):
    gradient = func.grad(lambda *x: attend(*x).sum(), argnums=(0, 1, 2))
    return {
        "grad": lambda: gradient(*qkv),
        "jvp": lambda: func.jvp(attend, qkv, qkv),
        "HVP": lambda: func.jvp(gradient, qkv, qkv),
    }


def rows(match, rounds):
    """Results in the form that `timing.run_row` gives, for the rows whose name has `match`."""
    qkv = tuple(torch.randn(SHAPE) for _ in range(3))
    floor, results = _transforms(_empty, qkv), []
    for name, attend in _FUNCTIONS.items():
        for transform, ours in _transforms(attend, qkv).items():
            work = f"host time: {transform} of {name}"
            if match not in work:
                continue
            with without_kernels():
                seconds, least = timing.median_times([ours, floor[transform]], "cpu", 9 * rounds)
            peers = {"an empty Function": least}
            results.append({"work": work, "seconds": seconds, "peers": peers, "target": TARGET})
    return results
