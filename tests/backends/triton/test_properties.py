"""Random and crowded calls against the float64 reference."""

import pytest
import torch
from hypothesis import given, settings

from ...support.cases import Case, cases
from ...support.compare import check, curvatures, gradients, outputs
from .terms import outputs_and_tangents, separate_curvatures, separate_tangents

DERIVATIVES = outputs, gradients, outputs_and_tangents, separate_tangents, curvatures


@pytest.mark.parametrize(
    ("derivative", "share"),
    [
        (outputs, 0.5),
        (gradients, 0.25),
        (outputs_and_tangents, 0.2),
        (separate_tangents, 0.15),
        (curvatures, 0.1),
        (separate_curvatures, 0.07),
    ],
)
def test_random_calls(device, derivative, share):
    if device == "cpu":  # tiles are 32 by 16
        sizes = {"dtypes": (torch.float32, torch.float16), "max_length": 70, "max_batch": 2}
    else:  # nearly every example compiles its own kernels
        dtypes, share = (torch.bfloat16, torch.float16, torch.float32), share / 5
        sizes = {"dtypes": dtypes, "max_length": 400, "dims": (64, 19, 128)}

    @settings(max_examples=round(share * settings().max_examples))
    @given(cases(device=device, **sizes))
    def agrees(case):
        check(case, derivative, "triton")

    agrees()


# Few examples cannot be relied on to draw every option. These have them all between them.
_CROWDED = {
    "dense": {
        "options": {"softcap": 1.5, "dropout_p": 0.1, "return_lse": True, "window_size": (60, 5)},
        "extras": {
            "slopes": 1,
            "offsets": 1,
            "mask": ("float", (False, True, True, True)),
            "learnable": True,
        },
    },
    "segments": {
        "options": {"softmax_scale": -0.125},
        "extras": {"segments": "runs", "mask": ("bool", (True, False, False, True)), "sinks": True},
        "dtype": torch.float16,
    },
    "packed": {
        "options": {"causal": True, "dropout_p": 0.1, "return_lse": True},
        "extras": {"trailing": 3, "slopes": 1},
        "batch": 3,
        "lengths_q": (45, 0, 7),
        "lengths_k": (70, 4, 2),
        "dtype": torch.float16,
    },
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", _CROWDED)
def test_many_options_at_once(device, name, derivative):
    stretch = 1 if device == "cpu" else 5
    fields = {"dtype": torch.float32, "batch": 2, "lengths_q": (40,), "lengths_k": (53,)}
    fields |= _CROWDED[name]
    for side in ("lengths_q", "lengths_k"):
        fields[side] = tuple(stretch * length for length in fields[side])
    shape = {"heads": 2, "kv_heads": 1, "dim": 19, "v_dim": 8}
    case = Case(seed=0, device=device, packing="", strides="heads first", **shape, **fields)
    check(case, derivative, "triton")
