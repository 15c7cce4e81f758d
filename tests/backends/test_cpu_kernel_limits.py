"""Inputs that torch's fused CPU kernel gets wrong when it is handed them as they are."""

import pytest
import torch
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._backends import tiled

from ..support.compare import assert_accurate, gradients
from ..support.tools import assert_like_reference, qkv, randn


@pytest.fixture(autouse=True, params=[None, "aten_cpu"])
def _backend(request, nan_allocations):
    with fa.use_backend(request.param):
        yield


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (1, 1)}])
@pytest.mark.parametrize(
    "strides", [(12, 1, 12, 1), (12, 0, 1, 1), (1, 16, 8, 1), (24, 2, 12, 1), (0, 0, 0, 1)]
)
def test_overlapping_strides(strides, options):
    x = randn(200).as_strided((2, 5, 2, 8), strides)

    def compute(module):
        def attend(*tensors):
            return (module.flash_attn_func(*tensors, **options),)

        return attend(x, x, x), gradients(attend, (x, x, x))

    assert_like_reference(compute)


def test_sliding_windows_of_a_signal():
    x = randn(2, 12).unfold(1, 8, 1)
    expected = fa.reference.flash_attn_func(*[x[:, :, None]] * 3)[:, :, 0]
    assert_close(fa.scaled_dot_product_attention(x, x, x), expected)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"attn_mask": torch.tensor(True)}])
@pytest.mark.parametrize(("length", "heads", "dim"), [(4, 16, 80), (40, 4, 19)])
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1e3), (torch.float64, 1e7)])
def test_gradient_of_v_with_huge_scores(dtype, factor, length, heads, dim, options):
    q, k, v = qkv(length, batch=1, heads=heads, kv_heads=heads, dim=dim, dtype=dtype)

    def dv(module, q, k, v):
        return gradients(lambda v: (module.flash_attn_func(q, k, v, **options),), (v,))[0]

    tensors = q * factor, k * factor, v
    assert_accurate(dv(fa, *tensors), dv(fa.reference, *(t.double() for t in tensors)))


@pytest.mark.parametrize(
    "options", [{}, {"window_size": (2, 2)}, {"attn_mask": torch.tensor(True)}]
)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("length", [1, 3, 7, 15, 40])
def test_a_diverged_query_gives_a_nan_row(length, value, options):
    q, k, v = qkv(length, dtype=torch.float32)
    q[0, 0, 0, 0], k = value, k.abs()
    out, lse = fa.flash_attn_func(q, k, v, return_lse=True, **options)
    assert out[0, 0, 0].isnan().all()
    assert lse[0, 0, 0].isnan()
    assert out.isnan().sum() == out.shape[-1]


@pytest.mark.parametrize("source", ["key", "mask", "slopes", "overflow"])
def test_nan_scores_from_elsewhere(source):
    (q, k, v), options = qkv(3, 1, dtype=torch.float32), {}
    if source == "key":
        k[:] = torch.nan
    elif source == "overflow":
        q[:], k[:] = 1e30, 1e30
        options = {"softmax_scale": 1e10}
    else:
        options = {"attn_mask" if source == "mask" else "alibi_slopes": torch.full((4,), torch.nan)}
        options = {name: t[:, None, None] if source == "mask" else t for name, t in options.items()}
    assert fa.flash_attn_func(q, k, v, **options).isnan().all()


@pytest.mark.usefixtures("without_native_cpu")
def test_ordinary_values_stay_on_the_fused_kernel(monkeypatch):
    """A true lse of 0 looks like the kernel's failures."""
    monkeypatch.setattr(tiled, "run_tiled", lambda problem: pytest.fail("left the fused kernel"))
    q, k, v = qkv(6, dtype=torch.float32)
    q[:, 0] = 0

    def compute(module):
        return gradients(lambda *t: (module.flash_attn_func(*t, causal=True),), (q, k, v))

    assert_like_reference(compute)
