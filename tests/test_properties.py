"""Random calls against the float64 reference, on the back ends that run on a CPU."""

import pytest
import torch
from hypothesis import given

from .support.cases import ALL_FEATURES, cases
from .support.compare import check, curvatures, func_gradients, gradients, outputs, tangents

pytestmark = pytest.mark.usefixtures("nan_allocations")

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@pytest.mark.parametrize("derivative", [outputs, gradients, tangents, curvatures])
@given(case=cases(dtypes=DTYPES))
def test_tiled(derivative, case):
    check(case, derivative, "tiled")


@pytest.mark.parametrize("derivative", [outputs, gradients])
@given(case=cases(dtypes=DTYPES, features=ALL_FEATURES - {"softcap", "dropout", "learnable"}))
def test_aten_cpu(derivative, case):
    check(case, derivative, "aten_cpu")


@pytest.mark.parametrize("derivative", [func_gradients, curvatures])
@given(case=cases(dtypes=DTYPES))
def test_automatic_choice(derivative, case):
    check(case, derivative)
