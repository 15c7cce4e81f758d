"""Useful FLOP/s of each pass on a causal problem, beside a ceiling. Hidden pairs do not count."""

import torch
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_func as fa

from . import processor, work
from .rows import causal
from .timing import median_times

FLOAT32_TARGET = 0.8  # of the processor's peak
# (batch, heads, tokens, dim), and the back end that is forced.
_CASES = {
    "cpu": [((1, 8, 2048, 64), None), ((1, 4, 8192, 128), None), ((1, 8, 2048, 64), "tiled")],
    "cuda": [((4, 32, 4096, 64), None), ((4, 32, 4096, 64), "triton")],
}


def ceiling(device, dtype):
    """Its name, and its FLOP/s."""
    if device == "cpu":
        return processor.peak(dtype)
    matrix = torch.randn(8192, 8192, device=device, dtype=dtype)
    seconds = median_times([lambda: matrix @ matrix], device, 7)[0]
    return "a matrix product", 2 * len(matrix) ** 3 / seconds


def rates(device, dtype, match, rounds):
    results = []
    for shape, backend in _CASES[device]:
        batch, heads, tokens, dim = shape
        data = work.Data((batch, tokens, heads, dim), device, dtype)
        has_target = (device, dtype, backend) == ("cpu", torch.float32, None)
        with fa.use_backend(backend):
            chosen = fa.explain(*data.qkv, causal=True).passes
            for name, (kind, build) in PASSES.items():
                row = f"{name} {shape} on {chosen[kind].backend}"
                if match in row:
                    rate = _rate(build(causal, data), device, rounds)
                    target = FLOAT32_TARGET if has_target else None
                    results.append({"work": row, "flops": rate, "target": target})
    return results


def _rate(function, device, rounds):
    with FlopCounterMode(display=False, custom_mapping=fa.unmasked_flop_mapping()) as counter:
        function()
    return counter.get_total_flops() / median_times([function], device, rounds)[0]


def _through(outputs, inputs, directions):
    """Runs exactly one pass, by differentiating a graph that is kept."""
    return lambda: torch.autograd.grad(outputs, inputs, directions, retain_graph=True)


def _backward(attend, data):
    leaves = work.leaves_of(data)
    return _through(attend(*leaves), leaves, data.cotangent)


def _tangent(attend, data):
    leaves, cotangent = work.leaves_of(data), data.cotangent.detach().requires_grad_()
    gradients = torch.autograd.grad(attend(*leaves), leaves, cotangent, create_graph=True)
    return _through(gradients, cotangent, data.tangents)


def _curvature(attend, data):
    leaves = work.leaves_of(data)
    gradients = torch.autograd.grad(attend(*leaves), leaves, data.cotangent, create_graph=True)
    return _through(gradients, leaves, data.tangents)


# By name: the pass whose back end is named, and the work.
PASSES = {
    "forward": ("forward", work.forward),
    "backward": ("backward", _backward),
    "tangent": ("tangent", _tangent),
    "curvature": ("curvature", _curvature),
    "the fused pass of a jvp": ("tangent", work.jvp),
    "both fused passes of an HVP": ("curvature", work.squared_hvp),
}
