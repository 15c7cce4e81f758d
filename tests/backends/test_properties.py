"""Random calls against the float64 reference, on the back ends that run on a CPU."""

import pytest
import torch
from hypothesis import given

import flash_attn_func as fa

from ..support.cases import ALL_FEATURES, cases
from ..support.compare import check, curvatures, func_gradients, gradients, outputs, tangents
from ..support.tools import assert_like_reference, qkv

pytestmark = pytest.mark.usefixtures("nan_allocations")

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@pytest.mark.parametrize("derivative", [outputs, gradients, tangents, curvatures])
@given(case=cases(dtypes=DTYPES))
def test_tiled(derivative, case):
    check(case, derivative, "tiled")


@pytest.mark.parametrize("derivative", [outputs, gradients, tangents, curvatures])
@given(case=cases(dtypes=DTYPES))
def test_native_cpu(derivative, case):
    check(case, derivative, "native_cpu")


@pytest.mark.parametrize("derivative", [outputs, gradients])
@given(case=cases(dtypes=DTYPES, features=ALL_FEATURES - {"softcap", "dropout", "learnable"}))
def test_aten_cpu(derivative, case):
    check(case, derivative, "aten_cpu")


@pytest.mark.usefixtures("without_native_cpu")
@pytest.mark.parametrize("derivative", [func_gradients, curvatures])
@given(case=cases(dtypes=DTYPES))
def test_automatic_choice_among_the_fallbacks(derivative, case):
    check(case, derivative)


@pytest.mark.parametrize("length", [(200, 200), (600, 600), (1100, 1030), (300, 1100)])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": True, "q_offset": 0},
        {"window_size": (450, -1)},
        {"causal": True, "alibi_slopes": torch.tensor([0.5, 0.01], dtype=torch.float64)},
    ],
)
def test_aten_cpu_over_several_blocks_of_keys(length, options):
    tensors = qkv(*length, batch=1, heads=2, kv_heads=1, dim=176)

    def compute(module):
        def attend(*tensors):
            return (module.flash_attn_func(*tensors, **options),)

        return attend(*tensors), gradients(attend, tensors)

    with fa.use_backend("aten_cpu"):
        assert_like_reference(compute)


@pytest.mark.usefixtures("without_native_cpu")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "aten_cpu"),
        ({"causal": True}, "aten_cpu"),
        ({"q_segment_ids": torch.zeros(2, 6, dtype=torch.int32)}, "aten_cpu"),
        ({"window_size": (1, 0)}, "tiled"),
        ({"attn_mask": torch.arange(6) < 5}, "tiled"),
        ({"alibi_slopes": torch.ones(4)}, "tiled"),
    ],
)
def test_aten_cpu_is_chosen_only_for_calls_that_its_kernel_takes(options, expected):
    assert fa.explain(*qkv(), **options).backend == expected
    with fa.use_backend("aten_cpu"):
        assert fa.explain(*qkv(), **options).backend == "aten_cpu"
