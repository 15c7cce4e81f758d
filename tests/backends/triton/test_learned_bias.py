"""Derivatives in the mask and the slopes."""

import pytest
import torch
from torch import func

import flash_attn_func as fa

from ...support.cases import offsets_of
from ...support.compare import curvatures, gradients, probes, tangents
from .terms import separate_tangents
from .test_kernels import (
    assert_all_accurate,
    assert_like_tiled,
    attention,
    launches,
    small,
    with_processors,
)


def _with_mask(q, k, v, mask, **options):
    return fa.flash_attn_func(q, k, v, attn_mask=mask, **options)


def _mask(device, *shape):
    mask = torch.randn(shape, device=device)
    return mask.masked_fill(mask < -1, -torch.inf)


@pytest.mark.parametrize(
    "shape",
    [(2, 2, 5, 9), (1, 2, 5, 9), (2, 1, 5, 9), (2, 2, 1, 9), (1, 9), (2, 1, 5, 1), (1, 1)],
    ids=str,
)
def test_each_broadcast_of_the_mask(device, shape):
    tensors = *small(device, 5, 9, batch=2), _mask(device, *shape)
    assert_like_tiled(gradients, tensors, function=_with_mask, causal=True)


@pytest.mark.parametrize("shape", [(1, 34), (18, 1), (18, 34)], ids=str)
@pytest.mark.parametrize("derivative", [gradients, tangents, separate_tangents, curvatures])
def test_only_the_bias_moves(device, derivative, shape):
    q, k, v = small(device, 18, 34, heads=1)

    def biased(mask, slopes, **options):
        return _with_mask(q, k, v, mask, alibi_slopes=slopes, **options)

    tensors = _mask(device, *shape), torch.tensor([0.1], device=device)
    assert_like_tiled(derivative, tensors, function=biased, softcap=2.0)


@pytest.mark.parametrize(
    ("shape", "processors", "rounds"),
    [((5, 9), 1, 6), ((5, 9), 4, 2), ((5, 9), 99, 1), ((2, 1, 5, 9), 3, 2), ((3, 5, 9), 1, 2)],
    ids=str,
)
def test_programs_that_share_a_mask_take_turns(device, shape, processors, rounds):
    tensors = *small(device, 5, 9, batch=2, heads=3), _mask(device, *shape)
    with with_processors(device, processors), launches() as log:
        assert_like_tiled(gradients, tensors, function=_with_mask, deterministic=True)
    turns = [arguments["d_bias"].mask for name, arguments in log if name == "pullback"]
    assert sum(turn.gradient is not None for turn in turns) == rounds


@pytest.mark.parametrize("mapped", ["queries", "mask"])
def test_a_mask_under_vmap(device, mapped):
    (q, k, v), mask = small(device, 5, 9, batch=2, heads=1), _mask(device, 2, 1, 5, 9)
    if mapped == "queries":
        axes, tensors = (0, None, None, None), (torch.stack([q, -q]), k, v, mask)
    else:
        axes, tensors = (None, None, None, 0), (q, k, v, mask)

    def mapped_gradients(attend, tensors):
        return gradients(func.vmap(attend, axes), tensors)

    assert_like_tiled(mapped_gradients, tensors, function=_with_mask)


def test_an_expanded_mask_has_a_gradient_for_each_element(device):
    tensors = *small(device, 5, 9, batch=2), _mask(device, 5, 1).expand(2, 2, 5, 9)
    assert_like_tiled(gradients, tensors, function=_with_mask)


@pytest.mark.parametrize("rows", [1, 9])
def test_nan_at_hidden_pairs_stays_out_of_the_bias(device, rows):
    (q, k, v), mask = small(device, 9, 7, heads=1), torch.randn(rows, 7, device=device)
    mask[:, 2] = -torch.inf
    clean = q, k, v, mask, torch.tensor([0.1], device=device)

    def poisoned(q, k, v, mask, slopes):
        q, k, v, mask = (t.clone() for t in (q, k, v, mask))
        q[:, :2] = k[:, 2] = v[:, 2] = torch.nan  # causal, so two queries see no key
        return q, k, v, mask.masked_fill(clean[3].isinf() & mask.isfinite(), torch.nan), slopes

    def biased(q, k, v, mask, slopes, **options):
        return _with_mask(q, k, v, mask, alibi_slopes=slopes, causal=True, **options)

    def every_pass(backend, x, u):
        def pulled_back(*x):
            results, pullback = func.vjp(attention(backend, biased), *x)
            return *results, *pullback(probes(results, 1))

        return sum(func.jvp(pulled_back, x, u), ())

    direction = probes(clean, 2)
    ours = every_pass("triton", poisoned(*clean), poisoned(*direction))
    assert_all_accurate(ours, every_pass("tiled", clean, direction))


@pytest.mark.parametrize("derivative", [gradients, curvatures])
def test_each_packed_sequence_has_its_own_slopes(device, derivative):
    def packed(q, k, v, slopes, **options):
        offsets = offsets_of((3, 0, 14), device)
        sizes = offsets, offsets, 14, 14
        return fa.flash_attn_varlen_func(q, k, v, *sizes, alibi_slopes=slopes, **options)

    tensors = *small(device, batch=None), torch.rand(3, 2, device=device)
    assert_like_tiled(derivative, tensors, function=packed)


def test_distant_keys_do_not_magnify_the_rounding_of_a_half_output(device):
    """The saved out is rounded, so a row of dS does not quite sum to zero."""
    q, k, v = small(device, 9, dtype=torch.float16)

    def slope_gradient(backend, *tensors):
        def out(slopes):
            return attention(backend, alibi_slopes=slopes, q_offset=2000)(*tensors)[:1]

        return gradients(out, (torch.full((2,), 2**-10, device=device),))[0]

    exact = slope_gradient("tiled", q.double(), k.double(), v.double())
    error = (slope_gradient("triton", q, k, v) - exact).abs().max()
    assert error < 2 * torch.finfo(torch.float16).eps * exact.abs().max()
