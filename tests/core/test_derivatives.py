"""Derivatives beyond the first, through every PyTorch interface."""

from functools import partial, reduce
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck

import flash_attn_func as fa

from ..support.cases import cases, offsets_of
from ..support.compare import assert_accurate, probes
from ..support.tools import Calls, assert_like_reference, qkv, randn


def finite(tensors):
    return tuple(t.masked_fill(t == -torch.inf, 0.0) for t in tensors)


def moving(directions, tensors):
    """Directions that depend on the point, so that outer derivatives reach them too."""
    return tuple(d * t.cos() for d, t in zip(directions, tensors, strict=True))


def under(transform, function, level):
    """Transform a function from tensors to tensors into another one."""

    def with_vmap(*tensors):
        def scaled(factor):
            shared = level if len(tensors) > 1 else None  # one argument stays unmapped
            return function(*(t if i == shared else t * factor for i, t in enumerate(tensors)))

        factors = torch.tensor([1.0, 0.5], dtype=torch.float64)
        return func.vmap(scaled, randomness="same")(factors)

    def with_jvp(*tensors):
        return func.jvp(function, tensors, moving(probes(tensors, level), tensors))[1]

    def with_vjp(*tensors):
        results, pullback = func.vjp(function, *tensors)
        return pullback(moving(probes(results, level), results))

    def with_grad(*tensors):
        def loss(*tensors):
            return sum((1 + result.square()).sqrt().sum() for result in function(*tensors))

        return func.grad(loss, argnums=tuple(range(len(tensors))))(*tensors)

    return {"vmap": with_vmap, "jvp": with_jvp, "vjp": with_vjp, "grad": with_grad}[transform]


@settings(max_examples=settings().max_examples * 2)
@given(
    case=st.one_of(cases(max_length=12), cases(max_length=150, dims=(2, 3), max_batch=2)),
    stack=st.lists(st.sampled_from(["jvp", "grad", "vjp", "vmap"]), min_size=2, max_size=3),
)
def test_any_stack_of_transforms(case, stack):
    def derivative(module, **overrides):
        attend, tensors = case.bind(module, **overrides)
        hidden = [t == -torch.inf for t in tensors]  # kept out of the transforms' arithmetic

        def function(*tensors):
            pairs = zip(tensors, hidden, strict=True)
            return finite(attend(*(t.masked_fill(h, -torch.inf) for t, h in pairs)))

        for level, transform in enumerate(stack):
            function = under(transform, function, level)
        return function(*(t.contiguous() for t in finite(tensors)))

    dropout_mask = case.dropout_mask("tiled")
    expected = derivative(fa.reference, dropout_mask=dropout_mask)
    for ours, exact in zip(derivative(fa), expected, strict=True):
        assert_accurate(ours, exact)


def scalar_loss(module):
    """A function of seven numbers, one for each differentiable argument. Two rows see no key."""
    torch.manual_seed(0)
    q, k, v = qkv(5, 3)
    mask, slopes, sinks = randn(1, 4, 5, 3), randn(4), randn(4)

    def loss(a):
        out, lse = module.flash_attn_func(
            q + a[0] * q.sin(),
            k + a[1] * k.cos(),
            v * a[2],
            causal=True,
            softcap=2.0,
            attn_mask=mask * a[3],
            alibi_slopes=slopes * a[4],
            sinks=sinks * a[5],
            softmax_scale=a[6],
            return_lse=True,
        )
        return out.sin().sum() + lse.cos().sum()

    return loss


POINT = torch.linspace(0.3, 0.9, 7, dtype=torch.float64)
JACOBIANS = {"f": func.jacfwd, "r": func.jacrev}


@pytest.mark.parametrize(
    "modes", ["".join(m) for n in (2, 3) for m in product("fr", repeat=n)] + ["rfrf"]
)
def test_every_mix_of_jacobians(modes):
    def derivative(module):
        return reduce(lambda f, mode: JACOBIANS[mode](f), modes, scalar_loss(module))(POINT)

    assert_like_reference(derivative)


def through_forward_ad(loss):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(forward_ad.make_dual(POINT, POINT.cos()))).tangent


def backward_through_tangent(loss):
    a = POINT.clone().requires_grad_()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(a, a.cos()))).tangent
    tangent.backward()
    return a.grad


def backward_through_func_jvp(loss):
    a = POINT.clone().requires_grad_()
    func.jvp(loss, (a,), (a.cos(),))[1].backward()
    return a.grad


def forward_ad_over_backward(loss):
    with forward_ad.dual_level():
        a = forward_ad.make_dual(POINT.clone().requires_grad_(), POINT.cos())
        return forward_ad.unpack_dual(torch.autograd.grad(loss(a), a)[0]).tangent


def three_backward_passes(loss):
    a = POINT.clone().requires_grad_()
    value = loss(a)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(value, a, create_graph=True)
        value = gradient.square().sum()
    return gradient


def three_backward_passes_with_offloading(loss):
    with torch.autograd.graph.save_on_cpu():
        return three_backward_passes(loss)


def penalty_on(derivative):
    """`vectorize=True` with `create_graph=True` silently drops the graph of a plain Function."""

    def penalty(loss):
        a = POINT.clone().requires_grad_()
        result = derivative(loss, a, create_graph=True, vectorize=True)
        return torch.autograd.grad(result.square().sum(), a)

    return penalty


def vectorized_third_derivative(loss):
    hessian = partial(functional.hessian, loss, create_graph=True)
    return functional.jacobian(hessian, POINT, vectorize=True)


ROUTES = {
    "hessian": lambda loss: func.hessian(loss)(POINT),
    "vmap of hessian": lambda loss: func.vmap(func.hessian(loss))(torch.stack([POINT, POINT / 2])),
    "linearize": lambda loss: func.linearize(loss, POINT)[1](POINT.cos()),
    "vmap of linearize": lambda loss: func.vmap(func.linearize(loss, POINT)[1])(POINT.diag()),
    "linearize of grad": lambda loss: func.linearize(func.grad(loss), POINT)[1](POINT.cos()),
    "jvp of a pullback": lambda loss: func.jvp(func.vjp(loss, POINT)[1], (POINT[0],), (POINT[1],)),
    "functional.hvp": lambda loss: functional.hvp(loss, POINT, POINT.cos()),
    "functional.vhp": lambda loss: functional.vhp(loss, POINT, POINT.cos()),
    "functional.jvp": lambda loss: functional.jvp(loss, POINT, POINT.cos()),
    "vectorized hessian": lambda loss: functional.hessian(loss, POINT, vectorize=True),
    "vectorized forward hessian": lambda loss: functional.hessian(
        loss, POINT, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
    "vectorized forward jacobian": lambda loss: functional.jacobian(
        loss, POINT, vectorize=True, strategy="forward-mode"
    ),
    "jacobian penalty": penalty_on(functional.jacobian),
    "hessian penalty": penalty_on(functional.hessian),
} | {
    route.__name__: route
    for route in (
        through_forward_ad,
        backward_through_tangent,
        backward_through_func_jvp,
        forward_ad_over_backward,
        three_backward_passes,
        three_backward_passes_with_offloading,
        vectorized_third_derivative,
    )
}


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")
@pytest.mark.parametrize("route", ROUTES)
def test_every_route(route):
    assert_like_reference(lambda module: ROUTES[route](scalar_loss(module)))


def dense_with_everything(q, k, v, mask, slopes, sinks, scale):
    return fa.flash_attn_func(
        q, k, v, 0.0, scale, True, (2, 0), 3.0, slopes, attn_mask=mask, sinks=sinks, return_lse=True
    )


def packed(qkv):
    return fa.flash_attn_varlen_qkvpacked_func(qkv, offsets_of([1, 3]), 3, causal=True)


def with_dropout(q, kv):
    torch.manual_seed(0)
    return fa.flash_attn_kvpacked_func(q, kv, dropout_p=0.4)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (fa.flash_attn_func, [(1, 3, 2, 2), (1, 4, 1, 2), (1, 4, 1, 3)]),
        (dense_with_everything, [(1, 3, 2, 2), (1, 4, 1, 2), (1, 4, 1, 2), (3, 4), (2,), (2,), ()]),
        (packed, [(5, 3, 1, 2)]),
        (with_dropout, [(1, 3, 2, 2), (1, 4, 2, 1, 2)]),
    ],
)
def test_gradcheck(function, shapes):
    inputs = [randn(*shape, requires_grad=True) for shape in shapes]
    assert gradcheck(
        function,
        inputs,
        check_forward_ad=True,
        check_batched_grad=True,
        # That check runs the function inside the legacy vmap, which refuses all random ops.
        check_batched_forward_grad=function is not with_dropout,
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_batched_grad=True)


def square_loss(q, k, v, **options):
    return fa.flash_attn_func(q, k, v, **options).square().sum()


def test_second_derivatives_use_the_explicit_operators():
    q, k, v = qkv()
    loss = partial(square_loss, k=k, v=v)
    for hvp in (lambda: func.jvp(func.grad(loss), (q,), (q,)), lambda: functional.hvp(loss, q, q)):
        with Calls() as calls:
            hvp()
        assert set(calls.counts) == {"forward", "backward", "tangent", "curvature"}


def test_inputs_without_a_tangent_cost_nothing():
    q, k, v = qkv()
    with Calls() as calls:
        func.jvp(func.grad(partial(square_loss, k=k, v=v)), (q,), (q,))
    for name in ("tangent", "curvature"):
        assert calls.problems[name].inputs[1].k is calls.problems[name].inputs[1].v is None
    assert calls.problems["curvature"].needs == {"q"}


def test_gradients_that_nobody_asked_for_cost_nothing():
    q, k, v = qkv(requires_grad=True)
    mask = randn(6, 6, requires_grad=True)
    with Calls() as calls:
        (dq,) = torch.autograd.grad(square_loss(q, k, v, attn_mask=mask), q, create_graph=True)
        assert calls.problems["backward"].needs <= {"q", "k", "v"}
        torch.autograd.grad(dq.sum(), v)
    assert calls.problems["curvature"].needs == {"v"}
