"""Runs a test on each vendor back end: over its simulator, and on a GPU where there is one."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flash_attn_func as fa
from flash_attn_func._backends import registry, selection
from flash_attn_func._backends.vendor import aten_flash, flash_attn_2, flash_attn_3

from ..simulators import cudnn_first, simulated_gpu
from .compare import assert_accurate, gradients

FLASH = ("flash_attn_2", "aten_flash")  # FlashAttention-2's kernels
ALL_FLASH = ("flash_attn_3", *FLASH)


@dataclass
class Vendor:
    name: str
    device: str
    served: list  # every problem that the back end has run

    @property
    def dtype(self):
        return torch.float32 if self.name == "aten_efficient" else torch.float16

    @property
    def passes(self):
        return [problem.kind for problem in self.served]

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def qkv(self, batch=2, length_q=12, length_k=None, heads=2, kv_heads=None, dim=8):
        """Packed if `batch` is None."""
        lead = () if batch is None else (batch,)
        keys = *lead, length_q if length_k is None else length_k, kv_heads or heads, dim
        return self.randn(*lead, length_q, heads, dim), self.randn(*keys), self.randn(*keys)

    def offsets(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def on(*names):
    """Parametrise the `vendor` fixture."""
    simulated = [pytest.param((name, "cpu"), id=name) for name in names]
    real = [pytest.param((name, "cuda"), id=f"{name}-gpu", marks=pytest.mark.gpu) for name in names]
    return pytest.mark.parametrize("vendor", simulated + real, indirect=True)


def simulated(*names):
    return pytest.mark.parametrize("vendor", [(n, "cpu") for n in names], ids=names, indirect=True)


@contextmanager
def preferring(name, device):
    """Automatic choice tries this back end, then "tiled"."""
    backend, served = selection.load(name), []
    run = backend.run

    def recorded(problem):
        served.append(problem)
        return run(problem)

    if device == "cpu":
        environment = simulated_gpu(name)
    else:
        flash_attn_2.unavailable.cache_clear()
        if name == "flash_attn_2" and flash_attn_2.unavailable():
            pytest.skip(flash_attn_2.unavailable())
        if name == "flash_attn_3" and flash_attn_3.unavailable():
            pytest.skip(flash_attn_3.unavailable())
        if name == "flash_attn_3" and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs compute capability 9.0")
        if name != "aten_efficient" and torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("needs compute capability 8.0")
        environment = mock.patch.dict(registry.AUTOMATIC, cuda=(name, "tiled"))
    with (
        environment,
        cudnn_first() if name == "aten_cudnn" else nullcontext(),
        mock.patch.object(backend, "run", recorded),
        mock.patch.object(selection, "WARN_WHEN_TILED", set()),
    ):
        yield Vendor(name, device, served)


def draws_dropout(name):
    return name == "flash_attn_2" or (name == "aten_flash" and not aten_flash.aten.OLD_FLASH)


def dense_call(**options):
    return lambda module, *qkv: module.flash_attn_func(*qkv, **options)


def packed_call(cu_q, cu_k, longest_q, longest_k, **options):
    lengths = cu_q, cu_k, longest_q, longest_k
    return lambda module, *qkv: module.flash_attn_varlen_func(*qkv, *lengths, **options)


def with_gradients(function, tensors):
    def as_tuple(*xs):
        result = function(*xs)
        return result if isinstance(result, tuple) else (result,)

    return *as_tuple(*tensors), *gradients(as_tuple, tensors)


def assert_matches_reference(call, tensors, derivative=with_gradients, clean=None):
    """`call(module, *tensors)` on ours and on the reference, which gets `clean` if given."""
    clean = tensors if clean is None else clean
    actual = derivative(lambda *xs: call(fa, *xs), tensors)
    expected = derivative(lambda *xs: call(fa.reference, *xs), tuple(x.double() for x in clean))
    plain = [None] * len(expected)
    if tensors[0].dtype.itemsize == 2:
        plain = derivative(lambda *xs: call(fa.reference, *xs), clean)
    for ours, exact, rounded in zip(actual, expected, plain, strict=True):
        assert_accurate(ours, exact, rounded, precision=tensors[0].dtype)
    return actual
