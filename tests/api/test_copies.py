"""Results are stored as their callers use them."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._backends import selection
from flash_attn_func._problem import new_results_as_wanted


@pytest.fixture
def written(monkeypatch):
    """Runs a back end that writes its results as wanted, and lists where it wrote them."""
    tiled, addresses = selection.load("tiled"), {}
    run = tiled.run

    def run_as_wanted(problem):
        results = new_results_as_wanted(problem)
        for name, value in run(problem).items():
            addresses[name] = results[name].copy_(value).data_ptr()
        return results

    monkeypatch.setattr(tiled, "run", run_as_wanted)
    with fa.use_backend("tiled"):
        yield addresses


def _leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("heads_first", [True, False])
def test_a_step_of_the_drop_in_copies_no_result(written, heads_first):
    leaves = [_leaf(2, 3, 3, 4) for _ in "qkv"]
    tensors = leaves if heads_first else [leaf.transpose(1, 2) for leaf in leaves]
    out = fa.scaled_dot_product_attention(*tensors, is_causal=True)
    out.square().sum().backward()
    found = {"out": out} | {name: leaf.grad for name, leaf in zip("qkv", leaves, strict=True)}
    assert all(tensor.data_ptr() == written[name] for name, tensor in found.items())
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
    assert out.stride() == expected.stride()
    assert_close([x.grad for x in leaves], torch.autograd.grad(expected.square().sum(), leaves))


OFFSETS = torch.tensor([0, 2, 5])
PACKED = {
    "qkv": ((2, 5, 3, 2, 4), lambda m, x: m.flash_attn_qkvpacked_func(x)),
    "kv": ((2, 5, 2, 2, 4), lambda m, x: m.flash_attn_kvpacked_func(x.detach()[:, :, 0], x)),
    "varlen qkv": ((5, 3, 2, 4), lambda m, x: m.flash_attn_varlen_qkvpacked_func(x, OFFSETS, 3)),
    "varlen kv": (
        (5, 2, 2, 4),
        lambda m, x: m.flash_attn_varlen_kvpacked_func(x.detach()[:, 0], x, OFFSETS, OFFSETS, 3, 3),
    ),
}


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_gradient_is_written_in_place(written, name):
    shape, attend = PACKED[name]
    packed = _leaf(*shape)
    attend(fa, packed).square().sum().backward()
    assert packed.grad.select(-3, -2).data_ptr() == written["k"]
    expected = torch.autograd.grad(attend(fa.reference, packed).square().sum(), packed)
    assert_close([packed.grad], expected)


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_gradient_can_be_differentiated_and_mapped(written, name):
    shape, attend = PACKED[name]
    packed, direction = _leaf(*shape), _leaf(*shape).detach()

    def derivatives(module):
        out = attend(module, packed)
        cotangents = torch.stack([out.detach(), out.detach().cos()])
        mapped = torch.autograd.grad(
            out, packed, cotangents, retain_graph=True, is_grads_batched=True
        )
        (first,) = torch.autograd.grad(out.square().sum(), packed, create_graph=True)
        second = torch.autograd.grad(first, packed, direction)
        with forward_ad.dual_level():
            out = attend(module, forward_ad.make_dual(packed, direction))
            (dual,) = torch.autograd.grad(out.square().sum(), packed)
            return *mapped, *second, forward_ad.unpack_dual(dual).tangent

    assert_close(derivatives(fa), derivatives(fa.reference))


def test_a_packed_gradient_can_be_edited(written):
    packed = _leaf(2, 5, 3, 2, 4)
    (gradient,) = torch.autograd.grad(fa.flash_attn_qkvpacked_func(packed).sum(), packed)
    assert gradient.detach_().mul_(packed).requires_grad


def test_the_flash_functions_give_contiguous_results_for_transposed_input(written):
    tensors = [_leaf(2, 3, 5, 4).transpose(1, 2) for _ in "qkv"]
    out = fa.flash_attn_func(*tensors)
    assert all(x.is_contiguous() for x in (out, *torch.autograd.grad(out.sum(), tensors)))
