"""Surrounds every tensor that the kernels touch with poison.

A read outside an input, or an element left unwritten, then shows as NaN in a result. A write
outside a result fails an assertion.
"""

from contextlib import contextmanager
from functools import wraps
from unittest import mock

import torch

from flash_attn_func._backends.visibility import compact
from flash_attn_func._problem import Layout

_MARGIN = 2**15  # elements; more than a tile


def _poison(dtype):
    return torch.nan if dtype.is_floating_point else 113


def _moat(size, dtype, device):
    return torch.full((size + 2 * _MARGIN,), _poison(dtype), dtype=dtype, device=device)


def _surrounded(tensor):
    """The same values, strides and alignment, with poison around them and in any gaps."""
    if tensor is None:
        return None
    source = compact(tensor)
    span = 1 + sum((n - 1) * step for n, step in zip(source.shape, source.stride(), strict=True))
    memory, start = _moat(span + 16, tensor.dtype, tensor.device), tensor.storage_offset() % 16
    copy = memory.as_strided(source.shape, source.stride(), _MARGIN + start)
    return copy.copy_(source).expand(tensor.shape)


@contextmanager
def guard_zones():
    from flash_attn_func._backends.triton import passes

    launch_pass = passes.launch_pass

    @wraps(launch_pass)
    def guarded(problem):
        moats = []

        def empty(shape, *, dtype, device):
            moats.append(_moat(torch.Size(shape).numel(), dtype, device))
            return moats[-1][_MARGIN:-_MARGIN].view(shape)

        def zeros(shape, **options):
            return empty(shape, **options).zero_()

        problem = problem.map_tensors(
            **dict.fromkeys(("rows", "keys", "scores", "sequences"), _surrounded)
        )
        problem = problem._replace(layout=Layout(*map(_surrounded, problem.layout)))
        with mock.patch.multiple(torch, empty=empty, zeros=zeros):
            results = launch_pass(problem)
        for memory in moats:
            margins = torch.cat([memory[:_MARGIN], memory[-_MARGIN:]])
            intact = margins.isnan() if memory.is_floating_point() else margins == 113
            assert intact.all(), "a kernel wrote outside its tensor"
        return {name: result.clone() for name, result in results.items()}

    with mock.patch.object(passes, "launch_pass", guarded):
        yield
