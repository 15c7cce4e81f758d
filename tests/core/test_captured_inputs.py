"""Any number of further differentiable inputs pass through the rules and the operators by name.

No shipped back end takes any, so these tests bring their own, which uses autograd on the formula.
"""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._backends import registry, selection
from flash_attn_func._backends.protocol import Backend
from flash_attn_func._interface.arguments import dense_request
from flash_attn_func._problem import features, named
from flash_attn_func._tracing.graphs import run_or_record

from ..support.tools import qkv, randn

NAMES = ("gain", "shift", "tilt")


def formula(q, k, v, **captured):
    """Each captured tensor is (batch, keys), and changes the scores in a way of its own."""
    bias = sum((i + 1) * captured[name].sin() for i, name in enumerate(NAMES) if name in captured)
    return fa.reference.flash_attn_func(q, k, v, attn_mask=bias[:, None, None], return_lse=True)


def on_jets(function, jet):
    """The last term of function(jet), by differentiating in one direction at a time."""
    if len(jet) == 1:
        return function(jet[0])
    half = len(jet) // 2
    return func.jvp(lambda *lower: on_jets(function, lower), jet[:half], jet[half:])[1]


def by_formula(problem):
    def filled(term, like):
        return {
            name: named(term).get(name, torch.zeros_like(x)).clone() for name, x in like.items()
        }

    def outputs(x):
        return dict(zip(("out", "lse"), formula(**x), strict=True))

    def gradients(pair):
        return func.vjp(outputs, pair[0])[1](pair[1])[0]

    inputs = tuple(filled(term, named(problem.inputs[0])) for term in problem.inputs)
    if not problem.cotangents:
        return on_jets(outputs, inputs)
    like = {"out": problem.saved.out, "lse": problem.saved.lse}
    cotangents = [filled(term, like) for term in problem.cotangents]
    results = on_jets(gradients, tuple(zip(inputs, cotangents, strict=True)))
    return {name: results[name] for name in problem.needs}


@pytest.fixture
def _serving():
    def run(problem):  # autograd is off inside an operator's kernel, but not in another thread
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(by_formula, problem).result()

    supported = frozenset({*NAMES, *map(features.derivative_in, NAMES)})
    backend = Backend(selection.load("tiled").passes, supported, run)
    load = selection.load
    with (
        mock.patch.object(selection, "load", lambda n: backend if n == "formula" else load(n)),
        mock.patch.dict(registry.AUTOMATIC, cpu=(*registry.AUTOMATIC["cpu"], "formula")),
    ):
        yield


def ours(q, k, v, **captured):
    results = run_or_record(dense_request(q, k, v).problem.with_inputs(captured=captured))
    return results["out"], results["lse"]


def per_sample_gradients(loss, captured):
    return func.vmap(func.grad(loss))({name: torch.stack([x, -x]) for name, x in captured.items()})


def gradient_of_mapped(loss, captured):
    def total(captured):
        first, *_ = captured
        mapped = func.vmap(lambda x: loss(captured | {first: x}))
        return mapped(torch.stack([captured[first], captured[first].cos()])).sum()

    return func.grad(total)(captured)


def third_derivative(loss, captured):
    def penalty(function):
        return lambda x: sum(g.square().sum() for g in func.grad(function)(x).values())

    return func.grad(penalty(penalty(loss)))(captured)


def vectorized_hessian(loss, captured):
    def flat(*tensors):
        return loss(dict(zip(captured, tensors, strict=True)))

    return torch.autograd.functional.hessian(flat, tuple(captured.values()), vectorize=True)


@pytest.mark.usefixtures("_serving")
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "transform", [per_sample_gradients, gradient_of_mapped, third_derivative, vectorized_hessian]
)
def test_derivatives(transform, count):
    tensors, captured = qkv(3), {name: randn(2, 3) for name in NAMES[:count]}

    def derivative(attention):
        def loss(captured):
            out, lse = attention(*tensors, **captured)
            return out.square().sum() + lse.sin().sum()

        return transform(loss, captured)

    assert_close(derivative(ours), derivative(formula))


def test_the_shipped_back_ends_decline_them():
    with pytest.raises(RuntimeError, match="'tiled' declines, as it has no gain"):
        ours(*qkv(3), gain=randn(2, 3))
