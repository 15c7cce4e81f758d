import os
import platform
from functools import cache

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func._backends import native_cpu
from flash_attn_func._backends.native_cpu import passes, schedule
from flash_attn_func._backends.native_cpu.loading import Kernels
from flash_attn_func._backends.native_cpu.toolchain import FLAGS_VARIABLE

_NATIVE_BYTES = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)
# Without the wider instructions there are also fewer registers, and at 16 bytes no fused multiply.
# Hardly any x86 processor is that narrow, so those builds are optimised less, which is quicker.
_X86_FLAGS = {16: "-mno-avx -O1", 32: "-mno-avx512f", 64: ""}


@cache
def _kernels_for(vector_bytes):
    return Kernels()


@pytest.fixture
def on_native_cpu(nan_allocations):
    with fa.use_backend("native_cpu"):
        yield


@pytest.fixture(scope="module", params=[16, 32, 64], ids="{} bytes".format)
def at_each_width(request):
    """The compiler splits a vector that is wider than the processor's."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param != _NATIVE_BYTES:
            flags = [os.environ.get(FLAGS_VARIABLE, ""), f"-DVARIANT_VECTOR_BYTES={request.param}"]
            flags += ["-DPORTABLE_COUPLES"]
            flags += [_X86_FLAGS[request.param]] * (platform.machine() == "x86_64")
            patch.setenv(FLAGS_VARIABLE, " ".join(flags))
            patch.setattr(native_cpu, "kernels", _kernels_for(request.param))
        yield


class _Forgetful(dict):
    def __setitem__(self, key, value):
        """Every pass is planned anew, under whatever limits a test sets."""


@pytest.fixture
def set_threads(monkeypatch):
    """With threads set, even the smallest call is cut up for them."""
    monkeypatch.setattr(schedule, "_MULTIPLICATIONS_PER_THREAD", 1)
    monkeypatch.setattr(schedule, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(passes, "_prepared", _Forgetful())
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
