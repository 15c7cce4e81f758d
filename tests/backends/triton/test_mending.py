"""Triton's kernels correct a vendor's results, on the device."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func._backends import triton

from ...simulators import ALL_VENDORS, cudnn_kernels
from ...support.compare import gradients, outputs
from ...support.large_scores import relative_errors, tied, underflowing, with_a_huge_score
from ...support.probing import planted, tf32
from ...support.vendors import packed_call, preferring, with_gradients
from .test_kernels import attention, launches
from .test_precision import reference, with_a_common_part, with_one_huge_query


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        *[(name, 1e7, {}) for name in ALL_VENDORS],
        ("aten_efficient", 1e9, {}),
        ("aten_efficient", -1e5, {"causal": True}),
        ("aten_flash", -1e7, {"causal": True, "attn_mask": torch.arange(24) > 2}),
    ],
)
def test_gradients_at_huge_scores(device, name, size, options):
    options = {n: x.to(device) if torch.is_tensor(x) else x for n, x in options.items()}
    options |= {"queries": 20, "keys": 24}
    with preferring(name, device) as vendor:
        dtype = vendor.dtype
        ours, tensors = tied(size, dtype, device, **options)
        exact, _ = tied(size, dtype, device, fa.reference, **options)
        errors = relative_errors(gradients, ours, exact, tensors)
    assert vendor.passes == ["forward", "backward"]
    assert errors.max() < (1e-5 if dtype is torch.float32 else 3e-3)


@pytest.mark.parametrize("setting", [nullcontext, tf32])
def test_one_huge_query_costs_no_accuracy(device, setting):
    functions = (lambda *xs, f=f: f(*xs)[:1] for f in (attention(None), reference))
    with setting(), preferring("aten_efficient", device) as vendor:
        assert relative_errors(gradients, *functions, with_one_huge_query(device)).max() < 1e-5
    assert vendor.passes == ["forward", "backward"]


def test_a_single_exact_query_is_not_taken_for_tf32(device):
    q, k, v = torch.randn(3, 8, 4, 4, 8, generator=torch.Generator().manual_seed(0)).to(device)
    tensors, function = (q[:, :1], k, v), attention(None, deterministic=True)
    with preferring("aten_efficient", device):
        mended = with_gradients(function, tensors)
        with mock.patch.object(triton, "mend", lambda problem, results, *_: results):
            assert all(map(torch.equal, mended, with_gradients(function, tensors)))


@pytest.mark.parametrize("name", ["flash_attn_2", "flash_attn_3"])
def test_an_underflowed_row_is_told_from_one_without_a_key(device, name):
    q, k, v = (x[0] for x in with_a_huge_score(device))
    with underflowing(), preferring(name, device) as vendor:
        offsets = vendor.offsets(0, 12), vendor.offsets(0, 9)
        out = fa.flash_attn_varlen_func(q, k, v, *offsets, 12, 9, causal=True)
    assert vendor.passes == ["forward"]
    assert not out[:3].any()
    assert torch.equal(out[8], v[2])


@pytest.mark.parametrize(("keys", "is_checked"), [(64, False), (65, True)])
def test_a_forward_pass_that_may_split_its_keys_is_checked(device, keys, is_checked):
    with preferring("aten_flash", device) as vendor:
        q, k = (torch.randn(1, n, 2, 16).to(device, vendor.dtype) for n in (1, keys))
        with mock.patch.object(triton, "mend", wraps=triton.mend) as mend:
            fa.flash_attn_func(q, k, k)
    assert mend.called == is_checked


def test_other_heads_keep_the_vendors_bits(device):
    with preferring("aten_efficient", device) as vendor, launches() as log:
        function, tensors = tied(1e7, vendor.dtype, device, deterministic=True)
        mended = with_gradients(function, tensors)
        with mock.patch.object(triton, "mend", lambda problem, results, *_: results):
            given = with_gradients(function, tensors)
    assert not log, "a launch for every head"
    for ours, theirs in zip(mended[2:], given[2:], strict=True):
        assert torch.equal(ours[:, :, 0], theirs[:, :, 0])
        assert not torch.equal(ours[:, :, -1], theirs[:, :, -1])


def test_a_forward_pass_whose_weights_overflow(device):
    """As from a kernel that subtracts a rounded peak from unrounded scores."""

    def overflowed(out, lse, *rest):
        return out.masked_fill(lse.view(*out.shape[:3], 1) > 2**28, torch.nan), lse, *rest

    ours, tensors = tied(1e9, torch.float16, device)
    exact, _ = tied(1e9, torch.float16, device, fa.reference)
    with planted(cudnn_kernels, "forward", overflowed), preferring("aten_cudnn", device):
        assert relative_errors(outputs, ours, exact, tensors).max() < 1e-3


def test_real_scores_below_those_that_hide_padding(device):
    with preferring("aten_flash", device) as vendor:
        q, k, v = vendor.qkv(batch=1)
        tensors = torch.full_like(q, 6e4), torch.full_like(k, -6e4), v
        options = {"causal": True, "attn_mask": torch.arange(12, device=device) != 3}
        options["softmax_scale"] = 2.0**-12
        functions = attention(None, **options), partial(reference, **options)
        assert relative_errors(outputs, *functions, tensors).max() < 1e-3
    assert vendor.passes == ["forward"]


def test_a_vendors_gradients_after_a_tf32_forward_pass(device):
    tensors = with_a_common_part(device)
    choices = [("triton",), ("aten_efficient",)]
    with (
        tf32(),
        preferring("aten_efficient", device) as vendor,
        mock.patch("flash_attn_func._backends.selection.candidates", side_effect=choices),
    ):
        assert relative_errors(gradients, attention(None), reference, tensors)[2] < 3e-3
    assert vendor.passes == ["backward"]


@pytest.mark.parametrize("poisoned", range(3))
def test_nan_stays_in_its_sequence_on_flash_attn_3(device, poisoned):
    with preferring("flash_attn_3", device) as vendor:
        clean, offsets = vendor.qkv(batch=None, dim=12), vendor.offsets(0, 5, 12)
        function = partial(packed_call(offsets, offsets, 7, 7), fa)
        dirty = [x.clone() for x in clean]
        dirty[poisoned][5] = torch.nan
        found, expected = with_gradients(function, dirty), with_gradients(function, clean)
    assert set(vendor.passes) == {"forward", "backward"}
    assert found[0][5].isnan().all()
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours[:5], theirs[:5], atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("name", ["flash_attn_3", "flash_attn_2"])
def test_a_nan_query_has_a_nan_lse(device, name):
    with preferring(name, device) as vendor:
        q, k, v = vendor.qkv(batch=1)
        q[0, 3] = torch.nan
        _, lse, _, _, dv = with_gradients(attention(None), (q, k, v))
    assert lse[..., 3].isnan().all()
    assert dv.isnan().all()
