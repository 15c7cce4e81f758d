"""Random programs under random stacks of transforms, against the float64 reference."""

import pytest
import torch
from hypothesis import given, settings

from ..support.compare import check
from ..support.programs import program_cases, stacks, transformed

pytestmark = pytest.mark.usefixtures("nan_allocations")


@settings(max_examples=max(60, settings().max_examples // 2))
@given(case=program_cases(dtypes=(torch.float64, torch.float32), max_length=150), stack=stacks(3))
def test_tiled(case, stack):
    check(case, transformed(stack), "tiled")
