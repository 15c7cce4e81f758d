"""The page of common errors quotes real messages, and its remedies give the right values."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.func import functionalize, grad, hessian, jacrev, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flash_attn_func as fa
from flash_attn_func.bert_padding import unpad_input

from ..support.tools import ROOT, randn

compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)


@pytest.fixture
def x():
    return randn(2, 3, 2, 8)


def raises(*quotes):
    """An error with one of these texts, all of which are on the page."""
    page = (ROOT / "docs/errors.md").read_text(encoding="utf-8")
    assert all(f"`{quote}`" in page for quote in quotes)
    return pytest.raises(Exception, match="|".join(map(re.escape, quotes)))


def ours(x, **options):
    return fa.flash_attn_func(x, x, x, **options)


def torchs(x, **options):
    x = x.transpose(1, 2)
    return F.scaled_dot_product_attention(x, x, x, **options).transpose(1, 2)


def plain(x, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torchs(x, **options)


def loss_of(attend):
    return lambda x: attend(x).square().mean()


def hvp(loss, x):
    return jvp(grad(loss), (x,), (x,))[1]


def hvp_by_autograd(loss, x):
    leaf = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
    return torch.autograd.grad(gradient, leaf, x)[0]


@pytest.mark.parametrize(
    ("message", "product"),
    [
        ("Trying to use forward AD with _scaled_dot_product", hvp),
        ("derivative for aten::_scaled_dot_product", hvp_by_autograd),
    ],
)
def test_torchs_kernel_ran(message, product, x):
    with raises(message):
        product(loss_of(torchs), x)
    with fa.replace_sdpa():
        actual = product(loss_of(torchs), x)
    assert_close(actual, product(loss_of(plain), x))


@pytest.mark.parametrize(
    ("message", "reentrant"),
    [
        ("must override the setup_context staticmethod", True),
        ("don't yet support saved tensor hooks", False),
    ],
)
def test_a_checkpoint_under_func_grad(message, reentrant, x):
    loss = loss_of(partial(checkpoint, ours, use_reentrant=reentrant))
    with raises(message):
        grad(loss)(x)
    leaf = x.clone().requires_grad_()
    loss(leaf).backward()
    assert_close(leaf.grad, grad(loss_of(plain))(x))


def test_a_backward_pass_through_the_jvp_of_a_checkpoint(x):
    weight = randn(8, 8, requires_grad=True)
    recomputed = partial(checkpoint, use_reentrant=False)

    def tangent(layer):
        return jvp(layer, (x,), (x,))[1]

    with raises("A different number of tensors was saved", "must implement the jvp function"):
        tangent(partial(recomputed, lambda x: ours(x @ weight))).sum().backward()
    actual = recomputed(tangent, lambda x: ours(x @ weight))
    expected = tangent(lambda x: plain(x @ weight))
    assert_close(*(torch.autograd.grad(t.sum(), weight) for t in (actual, expected)))


def test_mse_loss_under_forward_over_reverse(x):
    actual = hvp(fa.exact_derivatives(lambda y: F.mse_loss(ours(y), x)), x)
    assert_close(actual, hvp_by_autograd(lambda y: F.mse_loss(plain(y), x), x))


def test_dropout_under_vmap(x):
    dropped, twins = partial(ours, dropout_p=0.5), torch.stack([x, x])
    with raises("called random operation while in randomness error mode"):
        vmap(dropped)(twins)
    assert not torch.equal(*vmap(dropped, randomness="different")(twins))


def test_derivatives_of_a_compiled_function(x):
    loss = loss_of(ours)
    with raises("does not currently support double backward"):
        hvp_by_autograd(compiled(loss), x)
    actual = compiled(lambda x, v: grad(lambda y: (grad(loss)(y) * v).sum())(x))(x, x.clone())
    assert_close(actual, hvp(loss_of(plain), x))


def test_the_way_to_compile_a_batch_of_hessians():
    samples = randn(2, 1, 3, 1, 2)
    actual = compiled(vmap(jacrev(jacrev(loss_of(ours)))))(samples)
    assert_close(actual, torch.stack([hessian(loss_of(plain))(x) for x in samples]))


def test_functionalize(x):
    with raises("NYI: Functionalize rule for custom_function_call"):
        functionalize(ours)(x)


def test_the_way_to_a_second_derivative_of_a_jagged_tensor():
    parts = randn(3, 2, 8), randn(5, 2, 8)
    nested = torch.nested.nested_tensor(list(parts), layout=torch.jagged)
    offsets = nested.offsets()

    def packed(x):
        return fa.flash_attn_varlen_func(x, x, x, offsets, offsets, 5, 5)

    def each(x):
        return torch.cat([plain(part[None])[0] for part in x.split([3, 5])])

    assert_close(hvp(loss_of(packed), nested.values()), hvp(loss_of(each), torch.cat(parts)))


def test_tokens_without_a_batch_axis(x):
    with raises("q must have shape (batch, seqlen, heads, headdim)"):
        ours(x[0])


def test_a_branch_in_a_mask_function(x):
    with raises("cannot use the value of a tensor"):
        ours(x, mask_mod=lambda b, h, i, j: j <= i and j < 9)
    actual = ours(x, mask_mod=lambda b, h, i, j: (j <= i) & (j < 9))
    assert_close(actual, plain(x, is_causal=True))


def test_unpadding_under_vmap(x):
    samples, masks = x[:, None], torch.tensor([[[1, 1, 1]], [[1, 1, 0]]])
    with raises("cannot be mapped by vmap, as the number of tokens would vary"):
        vmap(unpad_input)(samples, masks)
    actual = vmap(lambda x, mask: ours(x, q_segment_ids=mask.long() - 1))(samples, masks)
    assert_close(actual[1, :, :2], plain(samples[1, :, :2]))


def test_a_forced_back_end_that_declines(x):
    with raises("cannot run the forward pass"), fa.use_backend("aten_flash"):
        ours(x)
