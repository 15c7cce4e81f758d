"""Our own dropout: its statistics, and one mask for all passes of a call."""

from functools import partial

import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flash_attn_func as fa

from ..support.cases import offsets_of
from ..support.compare import gradients, probes
from ..support.tools import qkv, randn


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


def kept(tensors, p=0.3):
    return ~fa.flash_attn_func(*tensors, p, return_attn_probs=True)[2].signbit()


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_the_mask_looks_independent(p):
    noise = (kept(qkv(512), p).double() - (1 - p)) / (p * (1 - p)) ** 0.5

    def assert_standard_normal(sums, count):
        z = sums.flatten() / count**0.5
        assert z.mean().abs() < 5 / len(z) ** 0.5
        assert (z.square().mean() - 1).abs() < 5 * z.square().std() / len(z) ** 0.5

    for axis in (2, 3):
        assert_standard_normal(noise.sum(axis), 512)
    for axis in range(4):  # neighbours in batch, head, row and column
        pairs = noise.narrow(axis, 0, noise.shape[axis] - 1) * noise.narrow(
            axis, 1, noise.shape[axis] - 1
        )
        assert_standard_normal(pairs.sum(3), pairs.shape[3])
    rows = noise[0, 0] @ noise[0, 0].T  # all pairs of rows, which sums over every rectangle
    assert_standard_normal(rows[tuple(torch.triu_indices(512, 512, 1))], 512)


def test_the_seed_decides_the_mask():
    tensors = qkv()
    assert torch.equal(seeded(kept, tensors), seeded(kept, tensors))
    assert not torch.equal(kept(tensors), kept(tensors))


def test_no_dropout_draws_nothing():
    tensors, before = qkv(), torch.get_rng_state()
    fa.flash_attn_func(*tensors, dropout_p=0.0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("packed", [False, True])
def test_s_dmask_holds_the_signed_weights(packed):
    name, arguments = "flash_attn_func", qkv(130, 5, requires_grad=True)
    if packed:
        name = "flash_attn_varlen_func"
        arguments = *qkv(133, 9, batch=None), offsets_of([130, 3]), offsets_of([5, 4]), 130, 5
    results = getattr(fa, name)(*arguments, 0.3, causal=True, return_attn_probs=True)
    dmask = results[2]
    assert dmask.shape == (2, 4, 256, 128)
    assert not dmask.requires_grad
    plain = partial(getattr(fa.reference, name), causal=True, return_attn_probs=True)
    assert_close(results, plain(*arguments, 0.3, dropout_mask=~dmask.signbit()))


@pytest.mark.parametrize("in_dims", [0, None])
def test_vmap_randomness(in_dims):
    q, k, v = qkv()
    queries = q if in_dims is None else q.expand(3, *q.shape)

    def mapped(randomness, p=0.5):
        def attend(q, _):
            return fa.flash_attn_func(q, k, v, p)

        return func.vmap(attend, (in_dims, 0), randomness=randomness)(queries, torch.zeros(3))

    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error")
    assert_close(mapped("error", p=0.0)[0], fa.flash_attn_func(q, k, v))
    same, different = mapped("same"), mapped("different")
    assert torch.equal(same[0], same[2])
    assert not torch.equal(different[0], different[2])


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_per_sample_gradients_replay_each_samples_mask(randomness):
    q, k, v = qkv()
    queries = randn(3, *q.shape)

    def ours(q):
        out, _, dmask = fa.flash_attn_func(q, k, v, 0.3, return_attn_probs=True)
        return out.square().sum(), ~dmask.signbit()

    def plain(q, keep):
        return fa.reference.flash_attn_func(q, k, v, 0.3, dropout_mask=keep).square().sum()

    actual, keep = func.vmap(func.grad(ours, has_aux=True), randomness=randomness)(queries)
    assert_close(actual, func.vmap(func.grad(plain))(queries, keep))


@pytest.mark.parametrize(
    "jacobian",
    [
        lambda f, x: func.jacrev(f)(x),
        lambda f, x: func.jacfwd(f, randomness="same")(x),
        partial(torch.autograd.functional.jacobian, vectorize=True),
    ],
)
def test_jacobians_share_one_mask(jacobian):
    q, k, v = qkv(3)
    keep = seeded(kept, (q, k, v))
    actual = seeded(jacobian, lambda q: fa.flash_attn_func(q, k, v, 0.3), q)
    plain = partial(fa.reference.flash_attn_func, k=k, v=v, dropout_p=0.3, dropout_mask=keep)
    assert_close(actual, func.jacrev(plain)(q))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    tensors, attend = qkv(requires_grad=True), partial(fa.flash_attn_func, dropout_p=0.3)
    expected = seeded(gradients, lambda *t: (attend(*t).square(),), tensors)
    out = seeded(checkpoint, lambda *t: attend(*t).square(), *tensors, use_reentrant=reentrant)
    out.backward(probes([out], 1)[0])
    assert_close([t.grad for t in tensors], list(expected))


@pytest.mark.parametrize("transform", [lambda f: f, func.grad], ids=["eager", "grad"])
@pytest.mark.parametrize("cause", ["a declining back end", "bad offsets", "a bad option"])
def test_a_call_that_fails_leaves_the_generator_as_it_was(cause, transform):
    offsets = torch.tensor([0, 7 if cause == "bad offsets" else 6])
    softcap = -1.0 if cause == "a bad option" else 0.0

    def loss(x):
        with fa.use_backend("aten_cpu" if cause == "a declining back end" else None):
            return fa.flash_attn_varlen_qkvpacked_func(x, offsets, 6, 0.5, softcap=softcap).sum()

    x = torch.randn(6, 3, 2, 4)
    before = torch.get_rng_state()
    with pytest.raises((RuntimeError, ValueError), match=r"no dropout|cu_seqlens|softcap"):
        transform(loss)(x)
    assert torch.equal(torch.get_rng_state(), before)
