"""Random calls with awkward strides, magnitudes and values."""

import pytest
import torch

from ...support.awkward import KINDS, explore_awkward
from ...support.cases import ALL_FEATURES
from ...support.compare import curvatures, gradients, outputs, tangents
from .terms import separate_tangents


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("derivative", "examples"),
    [(outputs, 15), (gradients, 10), (tangents, 4), (separate_tangents, 3), (curvatures, 3)],
)
def test_awkward_inputs(device, derivative, examples, kind):
    if device == "cpu":
        sizes = {"dtypes": (torch.float32, torch.float16), "max_length": 40, "max_batch": 2}
    else:  # nearly every example compiles its own kernels
        sizes = {"dtypes": (torch.bfloat16, torch.float16, torch.float32), "dims": (64, 19)}
        examples = examples // 3
    features = ALL_FEATURES - {"learnable"}
    explore_awkward(kind, derivative, "triton", examples, device=device, features=features, **sizes)
