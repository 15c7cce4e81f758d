"""Derivatives of a function, and their comparison with the float64 reference."""

import math

import numpy as np
import torch
from torch import func

import flash_attn_func as fa


def probes(tensors, seed):
    """Fixed random directions shaped like `tensors`, exactly representable in every dtype."""
    generator = np.random.default_rng(seed)  # vmap would take torch's for randomness of its own
    return tuple(
        torch.tensor(generator.integers(-24, 25, tuple(t.shape)) / 16).to(t.device, t.dtype)
        for t in tensors
    )


def outputs(function, tensors):
    return function(*tensors)


def gradients(function, tensors):
    leaves = [t.detach().requires_grad_() for t in tensors]
    results = function(*leaves)
    return torch.autograd.grad(results, leaves, probes(results, 1))


def func_gradients(function, tensors):
    results, pullback = func.vjp(function, *tensors)
    return pullback(probes(results, 1))


def tangents(function, tensors):
    return func.jvp(function, tensors, probes(tensors, 2))[1]


def curvatures(function, tensors):
    """The tangent of the gradients, with the cotangents moving too."""
    cotangents = probes(function(*tensors), 1)

    def pulled_back(tensors, cotangents):
        return func.vjp(function, *tensors)[1](cotangents)

    directions = probes(tensors, 2), probes(cotangents, 3)
    return func.jvp(pulled_back, (tensors, cotangents), directions)[1]


def _error(actual, expected):
    assert actual.shape == expected.shape
    largest = float((actual.double() - expected).abs().max()) if expected.numel() else 0.0
    if math.isfinite(largest):
        return largest
    finite = expected.isfinite()
    assert torch.equal(actual[~finite].double(), expected[~finite])
    return float((actual.double() - expected)[finite].abs().max()) if finite.any() else 0.0


def _size(expected):
    return max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max())) if expected.numel() else 1.0


def _one_rounding(expected, precision):
    return _size(expected) * torch.finfo(precision).eps / 2


def assert_accurate(actual, expected, plain=None, factor=3, precision=None):
    """`expected` is in float64. With `plain`, the same formula run in a half type, allow `factor`
    times its error, which is taken to be at least one rounding to that `precision`."""
    actual, expected, precision = actual.detach(), expected.detach(), precision or actual.dtype
    if plain is None:
        bound = _size(expected) * (1e-10 if precision is torch.float64 else 3e-5)
    else:
        bound = factor * max(_error(plain.detach(), expected), _one_rounding(expected, precision))
    error = _error(actual, expected)
    assert error <= bound, f"error {error:.3g} exceeds {bound:.3g}"


# The dtypes of the reference's results in a half type, by the derivative, the dtypes of its inputs
# and the number of its results.
_RESULT_DTYPES = {}


def check(case, derivative, backend=None, mask_backend="tiled"):
    """Compare `derivative` of a case, run on `backend`, with that of the reference. Half types may
    have 2x the error of plain torch in their outputs and 3x in their derivatives."""
    function, tensors = case.bind(fa)
    with fa.use_backend(backend):
        actual = derivative(function, tensors)
    reference, _ = case.bind(fa.reference, dropout_mask=case.dropout_mask(mask_backend))
    expected = derivative(reference, tuple(t.double() for t in tensors))
    factor, plain = 2 if derivative is outputs else 3, [None] * len(expected)
    if case.dtype.itemsize == 2:
        kind = derivative, tuple(t.dtype for t in tensors), len(expected)
        # Plain torch is slow in half types, and its error could only widen this bound.
        if _RESULT_DTYPES.get(kind) == [x.dtype for x in actual] and all(
            _error(ours.detach(), exact) <= factor * _one_rounding(exact, case.dtype)
            for ours, exact in zip(actual, map(torch.detach, expected), strict=True)
        ):
            return
        plain = derivative(reference, tensors)
        _RESULT_DTYPES[kind] = [x.dtype for x in plain]
        assert [x.dtype for x in actual] == _RESULT_DTYPES[kind]
    for ours, exact, rounded in zip(actual, expected, plain, strict=True):
        assert_accurate(ours, exact, rounded, factor, precision=case.dtype)
