"""Derivatives by each way in which Triton can run them. A plain `jvp` fuses wherever it can."""

from torch import func

from benchmarks.triton_unfused import unfused

from ...support.compare import curvatures, probes, tangents


def outputs_and_tangents(function, tensors):
    return sum(func.jvp(function, tensors, probes(tensors, 2)), ())


def separate_tangents(function, tensors):
    with unfused():
        return tangents(function, tensors)


def separate_curvatures(function, tensors):
    with unfused():
        return curvatures(function, tensors)
