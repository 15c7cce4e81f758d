"""Random calls with awkward strides, magnitudes and values."""

import pytest
import torch

from ...support.awkward import KINDS, Scaled, explore_awkward
from ...support.cases import ALL_FEATURES, Case
from ...support.compare import check, curvatures, gradients, outputs, tangents


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("derivative", "examples"), [(outputs, 15), (gradients, 10), (tangents, 4), (curvatures, 3)]
)
def test_awkward_inputs(device, derivative, examples, kind):
    if device == "cpu":
        sizes = {"dtypes": (torch.float32, torch.float16), "max_length": 40, "max_batch": 2}
    else:  # nearly every example compiles its own kernels
        sizes = {"dtypes": (torch.bfloat16, torch.float16, torch.float32), "dims": (64, 19)}
        examples = examples // 3
    if kind == "magnitudes" and derivative is not outputs:
        sizes["largest_score_exponent"] = 4  # see the next test
    features = ALL_FEATURES - {"learnable"}
    explore_awkward(kind, derivative, "triton", examples, device=device, features=features, **sizes)


def test_a_float_mask_keeps_gradients_right_for_huge_scores(device):
    """Without one the weights are rebuilt from the lse, to a relative eps * |lse|."""
    shape = {"batch": 1, "lengths_q": (16,), "lengths_k": (16,), "heads": 1, "kv_heads": 1}
    shape |= {"dim": 4, "v_dim": 4}
    options = {"attn_mask": torch.zeros(1, device=device)}
    case = Case(0, torch.float32, device, "", "contiguous", **shape, options=options, extras={})
    check(Scaled(case, (15, 15, 0)), gradients, "triton")
