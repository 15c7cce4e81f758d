"""Random calls with awkward strides, magnitudes and values, on the back ends that run on a CPU."""

import pytest
import torch

from ..support.awkward import KINDS, explore_awkward
from ..support.cases import ALL_FEATURES
from ..support.compare import curvatures, gradients, outputs, tangents

pytestmark = pytest.mark.usefixtures("nan_allocations")

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("backend", "derivative"),
    [
        *[("native_cpu", derivative) for derivative in (outputs, gradients, tangents, curvatures)],
        *[("aten_cpu", derivative) for derivative in (outputs, gradients)],
        *[("tiled", derivative) for derivative in (outputs, gradients, tangents)],
        *[(None, derivative) for derivative in (outputs, gradients, curvatures)],
    ],
)
def test_awkward_inputs(backend, derivative, kind, request):
    if backend is None:
        request.getfixturevalue("without_native_cpu")
    declined = {"softcap", "dropout", "learnable"} if backend == "aten_cpu" else set()
    options = {"dtypes": DTYPES, "features": ALL_FEATURES - declined, "max_length": 100}
    explore_awkward(kind, derivative, backend, 40, **options)
