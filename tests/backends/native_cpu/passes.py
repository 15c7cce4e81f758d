"""Derivatives that reach every build of the kernel."""

from torch import func

from ...support.compare import curvatures, func_gradients, gradients, outputs, probes, tangents


def second_tangents(function, tensors):
    """The inner direction differs from the outer one and moves with it, so no term is zero."""

    def inner(*tensors):
        pairs = zip(probes(tensors, 4), tensors, strict=True)
        directions = tuple(u + t.nan_to_num(0, 0, 0).clamp(-1, 1) for u, t in pairs)
        return func.jvp(function, tensors, directions)[1]

    return tangents(inner, tensors)


def gradients_of_second_tangents(function, tensors):
    """What training on a Laplacian needs."""
    return func_gradients(lambda *t: second_tangents(function, t), tensors)


PASSES = outputs, gradients, tangents, curvatures, second_tangents, gradients_of_second_tangents


def every_pass(function, tensors):
    """`function` returns a tuple."""
    return [derivative(function, tuple(tensors)) for derivative in PASSES]
