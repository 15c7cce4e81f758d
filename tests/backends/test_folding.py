"""vmap copies no operand, and a back end with one batch axis copies only a bounded amount."""

from itertools import product

import pytest
import torch
from torch import func

import flash_attn_func as fa
from flash_attn_func._backends import folding, selection

from ..support.tools import Calls, assert_like_reference, qkv, randn


def memory(tensor):
    return tensor.untyped_storage().data_ptr()


def test_what_is_not_mapped_reaches_the_operators_in_place():
    q, k, v = qkv(batch=3)
    slopes, directions = randn(3, 4), randn(5, *q.shape)

    def loss(q):
        return fa.flash_attn_func(q, k, v, alibi_slopes=slopes).square().sum()

    with Calls() as calls:
        func.vmap(lambda u: func.jvp(func.grad(loss), (q,), (u,))[1])(directions)
    for kind in ("tangent", "curvature"):
        given = calls.problems[kind]
        for name, tensor in {"q": q, "k": k, "v": v, "slopes": slopes}.items():
            assert memory(getattr(given, name)) == memory(tensor)
        assert given.saved.out.stride(0) == given.saved.lse.stride(0) == 0


@pytest.mark.parametrize(("batch", "most_copies"), [(1, 0), (3, 2)])
def test_copies_of_shared_keys_stay_within_the_budget(batch, most_copies, monkeypatch):
    q, k, v = qkv(batch=batch)
    monkeypatch.setattr(folding, "_CPU_COPIES", 2 * (k.nbytes + v.nbytes))
    tiled, copies = selection.load("tiled"), []

    def run(problem, run=tiled.run):
        copied = memory(problem.k) != memory(k)
        copies.append(copied * problem.k.untyped_storage().nbytes() // k.nbytes)
        return run(problem)

    def gradients(module):
        loss = func.grad(lambda q: module.flash_attn_func(q, k, v).square().sum())
        return func.vmap(loss)(torch.stack([q * i for i in range(7)]))

    monkeypatch.setattr(tiled, "run", run)
    with fa.use_backend("tiled"):
        assert_like_reference(gradients)
    assert max(copies) == most_copies


@pytest.mark.parametrize("budget", [0, 3000, 2**23])
@pytest.mark.parametrize("mask_batch", [1, 2])
@pytest.mark.parametrize(("outer", "inner"), list(product(["q", "k", "attn_mask"], repeat=2)))
@pytest.mark.usefixtures("without_native_cpu")
def test_any_budget_gives_the_same_derivatives(outer, inner, mask_batch, budget, monkeypatch):
    monkeypatch.setattr(folding, "_CPU_COPIES", budget)
    shared = dict(zip("qkv", qkv(3), strict=True))
    shared |= {"attn_mask": randn(mask_batch, 1, 3, 3), "alibi_slopes": randn(4)}
    steps = randn(3), randn(2)

    def derivatives(module):
        def loss(x, first, second):
            x = x | {outer: x[outer] * first}
            x = x | {inner: x[inner] + second}
            return module.flash_attn_func(**x, causal=True).square().sum()

        def mapped(function):
            return func.vmap(func.vmap(function, (None, None, 0)), (None, 0, None))

        summed = func.grad(lambda x: mapped(loss)(x, *steps).sum())
        return mapped(func.grad(loss))(shared, *steps), func.jvp(summed, (shared,), (shared,))

    assert_like_reference(derivatives)
