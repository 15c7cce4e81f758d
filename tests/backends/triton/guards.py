"""Surrounds every tensor that a kernel is given with poison, whoever allocated it.

A read outside an input, or an element left unwritten, then shows as NaN in a result. A write
outside a tensor, or into a gap between its elements, fails an assertion.
"""

from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from flash_attn_func._problem import compact

_MARGIN = 2**15  # elements; more than a tile
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _poison(dtype):
    return torch.nan if dtype.is_floating_point else 113


def _same_bits(first, second):
    kind = _INTEGERS[first.element_size()]
    return torch.equal(first.view(kind), second.view(kind))


class _Moat:
    """A copy with the same strides and alignment, and poison around it and in any gaps."""

    def __init__(self, tensor):
        self._original = source = compact(tensor.detach())
        span = 1 + sum((n - 1) * s for n, s in zip(source.shape, source.stride(), strict=True))
        self._memory = source.new_full((span + 16 + 2 * _MARGIN,), _poison(source.dtype))
        start = _MARGIN + source.data_ptr() % 16 // source.element_size()
        self._copy = self._memory.as_strided(source.shape, source.stride(), start).copy_(source)
        self.tensor = self._copy.expand(tensor.shape)

    def is_written(self):
        return not _same_bits(self._copy, self._original)

    def hand_back(self):
        self._original.copy_(self._copy)

    def is_intact(self):
        """Destroys the copy."""
        self._copy.fill_(_poison(self._copy.dtype))
        return _same_bits(self._memory, torch.full_like(self._memory, _poison(self._copy.dtype)))


class _PoisonedAllocations(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        return result.fill_(_poison(result.dtype)) if "empty" in operator.name() else result


@contextmanager
def guard_zones():
    from flash_attn_func._backends.triton import launch, passes

    run = launch.run

    @wraps(run)
    def guarded(kernel, programs, arguments, *others):
        aligned = launch.parameters_of(kernel.fn).aligned(SimpleNamespace(**arguments))
        assert not any(x.data_ptr() % 16 for x in aligned if x is not None)
        moats = {}

        def surrounded(name, tensor):
            moats[moat := _Moat(tensor)] = name
            return moat.tensor

        with _disable_current_modes():
            copies = {
                name: tree_map_only(torch.Tensor, partial(surrounded, name), arguments[name])
                for name in kernel.arg_names
            }
            run(kernel, programs, copies, *others)
            for moat in [moat for moat in moats if moat.is_written()]:
                moat.hand_back()
            for moat, name in moats.items():
                assert moat.is_intact(), f"{kernel.__name__} wrote outside {name}"

    def poisoning(function):
        def poisoned(*arguments):
            with _PoisonedAllocations():
                return function(*arguments)

        return poisoned

    with (
        mock.patch.object(launch, "run", guarded),
        mock.patch.object(passes, "launch_pass", poisoning(passes.launch_pass)),
        mock.patch.object(passes, "mend_pass", poisoning(passes.mend_pass)),
    ):
        yield
