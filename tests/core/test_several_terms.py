"""A pass that returns several terms has every derivative, as torch.func finds on the formula."""

from functools import partial

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._interface.arguments import dense_request, heads_first_request
from flash_attn_func._problem import Inputs, Outputs, Saved
from flash_attn_func._tracing.graphs import run_or_record

from ..support.compare import curvatures, func_gradients, gradients, outputs, probes, tangents
from ..support.tools import Calls, qkv

OPTIONS = {"causal": True, "softcap": 3.0}
formula = partial(fa.reference.flash_attn_func, return_lse=True, **OPTIONS)


def in_order(problem):
    """The results, from the first term to the last."""
    results, width = run_or_record(problem), len(problem.needs) or 2
    ordered = tuple(results[name] for name in problem.result_names)
    return ordered[width:] + ordered[:width]


def with_direction(problem, q, k, v):
    return problem._replace(inputs=(*problem.inputs, Inputs(q.cos(), k.sin(), v * v)))


def out_and_tangent(q, k, v):
    problem = with_direction(dense_request(q, k, v, **OPTIONS).problem, q, k, v)
    return in_order(problem._replace(earlier_terms=(0,)))


def out_and_tangent_by_formula(q, k, v):
    return sum(func.jvp(formula, (q, k, v), (q.cos(), k.sin(), v * v)), ())


def gradients_and_tangents(q, k, v):
    forward = dense_request(q, k, v, **OPTIONS).problem
    problem = with_direction(forward, q, k, v)._replace(
        saved=Saved(**run_or_record(forward)),
        cotangents=(Outputs(q.tanh()), Outputs(q.exp())),
        needs=frozenset("kq"),
        earlier_terms=(0,),
    )
    return in_order(problem)


def gradients_and_tangents_by_formula(q, k, v):
    def pulled_back(q, k, v, cotangent):
        return func.vjp(lambda k, q: formula(q, k, v)[0], k, q)[1](cotangent)

    return sum(func.jvp(pulled_back, (q, k, v, q.tanh()), (q.cos(), k.sin(), v * v, q.exp())), ())


def two_directions(q, k, v):
    problem = dense_request(q, k, v, **OPTIONS).problem
    jet = *problem.inputs, Inputs(q=q.cos()), Inputs(k=k.sin()), Inputs()
    return in_order(problem._replace(inputs=jet, earlier_terms=(0, 1, 2)))


def two_directions_by_formula(q, k, v):
    direction = q.cos()

    def along_q(k):
        return sum(func.jvp(lambda q: formula(q, k, v), (q,), (direction,)), ())

    return sum(func.jvp(along_q, (k,), (k.sin(),)), ())


def mapped(function, tensors):
    q, k, v = tensors
    return func.vmap(lambda k: function(q, k, v))(torch.stack([k, -k]))


def gradient_of_one_result(function, tensors):
    return [gradients(lambda *x, i=i: function(*x)[i : i + 1], tensors) for i in (0, -2)]


DERIVATIVES = (
    outputs,
    gradients,
    func_gradients,
    tangents,
    curvatures,
    mapped,
    gradient_of_one_result,
)
FORMULAS = {
    out_and_tangent: out_and_tangent_by_formula,
    gradients_and_tangents: gradients_and_tangents_by_formula,
    two_directions: two_directions_by_formula,
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("ours", FORMULAS)
@pytest.mark.parametrize("backend", ["native_cpu", "tiled"])
def test_each_term_and_its_derivatives(backend, ours, derivative):
    tensors = qkv(5, 7)
    with fa.use_backend(backend):
        actual = derivative(ours, tensors)
    assert_close(actual, derivative(FORMULAS[ours], tensors))


@pytest.mark.parametrize("ours", FORMULAS)
def test_in_a_graph(ours):
    tensors = qkv(5, 7)
    graph = make_fx(ours, tracing_mode="fake")(*probes(tensors, 5))
    assert_close(tangents(graph, tensors), tangents(FORMULAS[ours], tensors))


@pytest.mark.parametrize("backend", ["native_cpu", "tiled"])
def test_a_direction_in_which_nothing_moves(backend):
    q, k, v = qkv()
    with fa.use_backend(backend):
        problem = dense_request(q, k, v).problem
    jet = *problem.inputs, Inputs(), Inputs(k=k), Inputs()
    results = run_or_record(problem._replace(inputs=jet, earlier_terms=(0, 1)))
    assert not any(results[name].any() for name in ("out.1", "lse.1", "out", "lse"))


def test_its_own_out_serves_its_backward_pass():
    with Calls() as calls:
        gradients(out_and_tangent, qkv())
    assert calls.counts == {"forward": 1, "tangent": 1, "backward": 2, "curvature": 1}


def test_with_heads_first():
    tensors = qkv(5, 7)
    swapped = [x.transpose(1, 2) for x in tensors]
    problem = with_direction(heads_first_request(*swapped, None, **OPTIONS).problem, *swapped)
    out, lse, tout, tlse = in_order(problem._replace(earlier_terms=(0,)))
    actual = out.transpose(1, 2), lse, tout.transpose(1, 2), tlse
    assert_close(actual, out_and_tangent_by_formula(*tensors))


def test_without_keys():
    tensors = qkv(5, 0)
    assert_close(out_and_tangent(*tensors), out_and_tangent_by_formula(*tensors))
