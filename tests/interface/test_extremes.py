"""Numbers at and past the limits of the kernels' types, and tensors made in another mode."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._interface.band import within_range

from ..support.compare import assert_accurate, curvatures, gradients, outputs, tangents
from ..support.tools import qkv

POWERS = [0, 2**31, 2**32, 2**58, 2**58 + 2**32, 2**60, 2**63, 2**70]
sizes = st.builds(lambda n, d: max(0, n + d), st.sampled_from(POWERS), st.integers(-4, 4))


@st.composite
def bands(draw):
    """Often with an edge that cuts through the keys, however far the offset."""
    offset = draw(sizes) * draw(st.sampled_from([1, -1]))
    near = st.integers(-4, 4).map(lambda d: max(0, abs(offset) + d))
    return offset, draw(st.tuples(*[st.one_of(near, sizes, st.just(-1))] * 2))


def visible(offset, window):
    left, right = window
    ahead = [[j - i - offset for j in range(6)] for i in range(6)]
    return torch.tensor(
        [[(left < 0 or n >= -left) and (right < 0 or n <= right) for n in row] for row in ahead]
    )


@pytest.mark.parametrize("backend", ["native_cpu", "aten_cpu", "tiled"])
@given(band=bands(), as_tensor=st.booleans())
def test_offsets_and_windows_of_any_size(backend, band, as_tensor):
    (offset, window), tensors = band, qkv()
    offsets = [offset, offset]
    if as_tensor:
        offsets = [max(-(2**63), min(offset, 2**63 - 1)), 2]
        offset = torch.tensor(offsets)
    mask = torch.stack([visible(n, window) for n in offsets])[:, None]
    with fa.use_backend(backend):
        out = fa.flash_attn_func(*tensors, q_offset=offset, window_size=window)
    assert_close(out, fa.reference.flash_attn_func(*tensors, attn_mask=mask))
    moved, sides = within_range(offset, window)
    assert max(*torch.as_tensor(moved).abs().flatten().tolist(), *sides) < 2**59


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("derivative", [outputs, gradients, tangents, curvatures])
@pytest.mark.parametrize(
    "option",
    [
        {"softmax_scale": 1e-50},
        {"softmax_scale": -1e-40},
        {"softmax_scale": 1e-320},
        {"softcap": 1e38},
        {"softcap": 1e39},
        {"softcap": 1e300},
        {"softcap": 1e-50},
    ],
    ids=str,
)
@pytest.mark.usefixtures("on_each_cpu_path")
def test_scales_and_caps_beyond_float32(option, derivative, dtype):
    tensors = qkv(dtype=dtype)

    def run(module, tensors):
        return derivative(lambda *x: (module.flash_attn_func(*x, causal=True, **option),), tensors)

    expected = run(fa.reference, tuple(x.double() for x in tensors))
    for ours, exact in zip(run(fa, tensors), expected, strict=True):
        assert_accurate(ours, exact)


@pytest.mark.parametrize("scale", [1e39, 10**400], ids=["float", "int"])
def test_a_scale_that_overflows_is_named(scale):
    with pytest.raises(ValueError, match=r"softmax_scale must .* got 1"):
        fa.flash_attn_func(*qkv(dtype=torch.float32), softmax_scale=scale)


@pytest.mark.parametrize("options", [{}, {"dropout_p": 1e-12, "return_attn_probs": True}])
def test_any_upper_bound_is_a_max_seqlen(options):
    tensors, offsets = qkv(8, batch=None), torch.tensor([0, 3, 8])
    out = fa.flash_attn_varlen_func(*tensors, offsets, offsets, 2**70, 2**70, **options)
    expected = fa.reference.flash_attn_varlen_func(*tensors, offsets, offsets, 5, 5)
    assert_close(out[0] if options else out, expected)


def mapped_scale(attend, scale):
    return func.vmap(attend)(torch.tensor([scale]))[0]


@pytest.mark.parametrize(
    "give",
    [
        lambda attend, scale: attend(torch.tensor(scale)),
        lambda attend, scale: attend(torch.tensor(scale, requires_grad=True)),
        mapped_scale,
    ],
    ids=["plain", "learnt", "mapped"],
)
@pytest.mark.parametrize("function", ["flash", "sdpa", "autocast"])
@pytest.mark.parametrize(
    ("dtype", "size", "scale"), [(torch.bfloat16, 4, 0.3), (torch.float16, 1000, 100.0)]
)
def test_a_tensor_scale_is_as_accurate_as_a_float(dtype, size, scale, function, give):
    q, k, v = qkv(32, heads=2, dim=16)
    q, k, v = (size * q).to(dtype), (4 * k).to(dtype), v.to(dtype)

    def attend(scale):
        if function == "sdpa":
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            return fa.scaled_dot_product_attention(*heads_first, scale=scale).transpose(1, 2)
        with torch.autocast("cpu", dtype, enabled=function == "autocast"):
            query = q.float() if function == "autocast" else q
            return fa.flash_attn_func(query, k, v, softmax_scale=scale)

    exact = fa.reference.flash_attn_func(q.double(), k.double(), v.double(), softmax_scale=scale)
    out = give(attend, scale)
    assert out.dtype is dtype
    assert_accurate(out, exact, attend(scale), factor=1.1)


def test_every_result_keeps_its_dtype_with_a_tensor_scale():
    results = fa.flash_attn_func(
        *qkv(dtype=torch.bfloat16), 0.1, torch.tensor(0.3), return_attn_probs=True
    )
    assert [x.dtype for x in results] == [torch.bfloat16, torch.float32, torch.bfloat16]


LISTS = {
    "alibi_slopes": [0.5, 0.25, 0.125, 1.0],
    "sinks": [0.5, 0.25, 0.125, 1.0],
    "q_segment_ids": [[0, 0, 1, 1, 1, 2]] * 2,
    "q_offset": [1, 2],
}


def test_lists_under_another_default_device():
    tensors, packed, offsets = qkv(), qkv(8, batch=None), [0, 1, 3, 5, 6, 8]
    cache = torch.randn(2, 8, 2, 4, dtype=torch.float64)

    def calls():
        return (
            fa.flash_attn_func(*tensors, **LISTS),
            fa.flash_attn_varlen_func(*packed, offsets, offsets, 2, 2),
            fa.flash_attn_with_kvcache(tensors[0], cache, cache, cache_seqlens=[3, 5]),
        )

    with torch.device("meta"):
        results = calls()
    assert_close(results, calls())


@pytest.mark.parametrize("name", [*LISTS, "attn_mask", "cu_seqlens"])
def test_an_option_cached_under_inference_mode_serves_training(name):
    values = LISTS | {"attn_mask": [True] * 5 + [False], "cu_seqlens": [0, 2, 6]}
    dtype = {"alibi_slopes": torch.float64, "cu_seqlens": torch.int32}.get(name)
    with torch.inference_mode():
        cached = torch.tensor(values[name], dtype=dtype)
    tensors = qkv(batch=None if name == "cu_seqlens" else 2)

    def gradient(module, option):
        def attend(*x):
            if name == "cu_seqlens":
                return (module.flash_attn_varlen_func(*x, option, option, 4, 4),)
            return (module.flash_attn_func(*x, causal=True, **{name: option}),)

        return gradients(attend, tensors)

    assert_close(gradient(fa, cached), gradient(fa.reference, cached.clone()))
