"""The guard zones fail on planted faults, in every result of every pass."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from ...support.compare import curvatures, gradients, outputs
from .guards import guard_zones
from .terms import separate_tangents
from .test_kernels import attention, small

DERIVATIVES = {f.__name__: f for f in (outputs, separate_tangents, gradients, curvatures)}
every_result = pytest.mark.parametrize(
    ("derivative", "kernel", "result"),
    [
        ("outputs", "forward", "out"),
        ("outputs", "forward", "lse"),
        ("separate_tangents", "tangent", "t_out"),
        ("separate_tangents", "tangent", "t_lse"),
        ("gradients", "pullback", "dx"),
        ("gradients", "pullback", "dy"),
        ("curvatures", "pullback", "dx"),
    ],
)


@contextmanager
def _misdirected(kernel_name, result, elsewhere):
    """Beneath the guards, a kernel writes this result to the tensor that `elsewhere` gives."""
    from flash_attn_func._backends.triton import launch

    run = launch.run.__wrapped__

    def faulty(kernel, programs, arguments, *others):
        if kernel.__name__ == kernel_name:
            moved = tree_map_only(torch.Tensor, elsewhere, arguments[result])
            arguments = arguments | {result: moved}
        run(kernel, programs, arguments, *others)

    with mock.patch.object(launch, "run", faulty), guard_zones():
        yield


@every_result
def test_a_write_past_a_result_fails(device, derivative, kernel, result):
    def further(tensor):
        return tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + 8)

    with (
        _misdirected(kernel, result, further),
        pytest.raises(AssertionError, match=f"{kernel} wrote outside {result}"),
    ):
        DERIVATIVES[derivative](attention("triton"), small(device, 5, heads=1))


@every_result
def test_an_unwritten_result_is_nan(device, derivative, kernel, result):
    with _misdirected(kernel, result, lambda tensor: tensor.clone()):
        results = DERIVATIVES[derivative](attention("triton"), small(device, 5, heads=1))
    assert any(tensor.isnan().all() for tensor in results)
