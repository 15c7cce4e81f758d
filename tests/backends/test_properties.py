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
def test_aten_cpu_at_lengths_where_its_plan_changes(length, options):
    tensors = qkv(*length, batch=1, heads=2, kv_heads=1, dim=176)

    def compute(module):
        def attend(*tensors):
            return (module.flash_attn_func(*tensors, **options),)

        return attend(*tensors), gradients(attend, tensors)

    with fa.use_backend("aten_cpu"):
        assert_like_reference(compute)


def test_aten_cpu_with_a_batch_that_takes_several_calls():
    tensors = qkv(260, batch=5, heads=8, kv_heads=8, dim=256)
    slopes = torch.rand(5, 8, dtype=torch.float64)

    def compute(module):
        def attend(*tensors):
            return (module.flash_attn_func(*tensors, causal=True, alibi_slopes=slopes),)

        return attend(*tensors), gradients(attend, tensors)

    with fa.use_backend("aten_cpu"):
        assert_like_reference(compute)
