"""A score or mask function means what torch computes for it, in every dtype."""

import math

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._interface.arguments import dense_request

from ..support import dtypes
from ..support.tools import qkv

BACKENDS = ["tiled", "native_cpu"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@settings(max_examples=max(40, settings().max_examples // 2))
@given(drawn=dtypes.typed_steps())
def test_random_steps_on_tiled(dtype, drawn):
    dtypes.assert_torchs_values(drawn, "tiled", dtype)


# Each example compiles a library.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@settings(max_examples=max(2, settings().max_examples // 60))
@given(drawn=dtypes.typed_steps())
def test_random_steps_on_native_cpu(dtype, drawn):
    dtypes.assert_torchs_values(drawn, "native_cpu", dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", dtypes.MASKS)
def test_a_mask_that_float32_would_get_wrong(name, backend):
    dtypes.assert_torchs_mask(name, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_derivatives_in_captures_of_each_dtype(backend):
    dtypes.assert_derivatives_in_captures_of_each_dtype(backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gradient_beyond_float32(backend):
    dtypes.assert_a_gradient_beyond_float32(backend)


def test_a_float64_tensor_with_no_axis_leaves_the_score_in_float32():
    cap = torch.tensor(20.0, dtype=torch.float64)
    request = dense_request(*qkv(dtype=torch.float32), score_mod=lambda s, *_: (s / cap).tanh())
    assert "double" not in request.problem.options.program


def test_a_tensor_with_no_axis_is_not_rounded_beside_a_score_in_a_half_type():
    tensors, gain = qkv(dtype=torch.float32), torch.tensor(1e5)
    with fa.use_backend("tiled"):
        found = fa.flash_attn_func(*tensors, score_mod=lambda s, *_: (s * 1e-5).half() * gain)
    assert_close(found, fa.flash_attn_func(*tensors))


def test_only_small_tensors_are_stacked_also_under_autocast():
    first, second = (torch.ones(6).expand(4, 6, 6) for _ in range(2))
    gains = torch.ones(40, dtype=torch.float16)

    def score_mod(score, b, h, i, j):
        return sum(score * gain for gain in gains) + first[h, i, j] * second[h, i, j]

    with torch.autocast("cpu"):
        problem = dense_request(*qkv(dtype=torch.float32), score_mod=score_mod).problem
    stored = [x.untyped_storage().nbytes() for x in problem.inputs[0].captured.values()]
    assert sorted(stored) == [6 * 4, 6 * 4, 40 * 4]


@pytest.mark.parametrize("module", [fa, fa.reference])
def test_a_number_that_scales_a_half_type_is_not_rounded_first(module):
    q, hidden = torch.zeros(1, 2, 1, 1), torch.tensor([0, 1e-3]).half()

    def score_mod(score, b, h, i, j):
        return hidden[i] * -1e6 + 1e5 * hidden[i] / 0.7

    with fa.use_backend("tiled"):
        _, lse = module.flash_attn_func(q, q[:, :1], q[:, :1], score_mod=score_mod, return_lse=True)
    assert torch.equal(lse[0, 0], score_mod(0, 0, 0, slice(None), 0).float())


_SIZES = [0.0, 1e-30, 1e-3, 0.5, 1.0, 1 + 2**-20, 3.0, 89.0, 1e25, 3e38, math.inf]
EXTREMES = torch.tensor([*_SIZES, *(-x for x in _SIZES), math.nan])
AT_EXTREMES = {
    **{name: getattr(torch, name) for name in ("hypot", "atan2", "logaddexp")},
    **{
        name: lambda x, y, name=name: getattr(x, name)()
        for name in ("asinh", "acosh", "atanh", "asin", "acos", "rsqrt", "frac", "sign")
    },
    "sinh": lambda x, y: x.sinh(),
    "cosh": lambda x, y: x.cosh(),
    "clamp": lambda x, y: x.clamp(min=y) + x.clamp(max=y) * 0.5,
    "floor_divide": lambda x, y: x.clamp(-89, 89) // y,
    "lerp to the end": lambda x, y: torch.lerp(x.clamp(-1e25, 1e25), y.clamp(-3, 3), 1.0),
}


@pytest.mark.parametrize("name", AT_EXTREMES)
def test_a_formula_at_the_ends_of_float32(name):
    """With one key the lse is the score. A score of inf would hide its sign, so it is mapped."""
    x, y = torch.cartesian_prod(EXTREMES, EXTREMES).T

    def finite(value):
        return torch.where(value.isnan(), 7.0, value.clamp(-3.3e38, 3.3e38))

    def score_mod(score, b, h, i, j):
        return finite(AT_EXTREMES[name](x[i], y[i]))

    q = torch.zeros(1, len(x), 1, 1)
    with fa.use_backend("tiled"):
        _, lse = fa.flash_attn_func(q, q[:, :1], q[:, :1], score_mod=score_mod, return_lse=True)
    # In float32, torch's vector code for these two overflows before their result does.
    operands = (x.double(), y.double()) if name in ("sinh", "cosh") else (x, y)
    assert_close(lse[0, 0], finite(AT_EXTREMES[name](*operands)).float(), rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("dtype", [*dtypes.DTYPES, torch.float8_e4m3fn, torch.uint16])
def test_an_expanded_capture_is_not_filled_in(dtype):
    bias = torch.ones(6).to(dtype).expand(1, 4, 6, 6)
    problem = dense_request(
        *qkv(dtype=torch.float32), score_mod=lambda s, b, h, i, j: s + bias[0, h, i, j].float()
    ).problem
    (operand,) = problem.inputs[0].captured.values()
    assert operand.untyped_storage().nbytes() <= 6 * 8
    assert operand.data_ptr() == bias.data_ptr() or dtype not in dtypes.DTYPES


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.complex64, torch.uint64])
def test_a_cast_that_cannot_be_followed_is_refused(dtype):
    with pytest.raises(ValueError, match=str(dtype)):
        fa.flash_attn_func(*qkv(), score_mod=lambda s, b, h, i, j: s + (i - j).to(dtype).float())
