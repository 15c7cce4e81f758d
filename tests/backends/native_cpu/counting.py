"""Measures the fused kernel's work without a clock, in builds of it that count their calls."""

import ctypes
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import torch

import flash_attn_func as fa
from flash_attn_func._backends import native_cpu
from flash_attn_func._backends.native_cpu import cache, toolchain
from flash_attn_func._backends.native_cpu.loading import Kernels

_FLAGS = [
    "-O0",
    "-finstrument-functions",
    "-include",
    str(Path(__file__).with_name("count_calls.h")),
]
_FLAGS += ["-Wl,-Bsymbolic"] * (sys.platform == "linux")  # the C library has the same hooks
_STEP = toolchain.VARIANTS[:2]
_kernels = Kernels()


def calls_in(step):
    """Those of the float32 forward pass and of the backward pass, while `step` runs."""
    with (
        mock.patch.dict(os.environ, {toolchain.FLAGS_VARIABLE: shlex.join(_FLAGS)}),
        mock.patch.object(native_cpu, "kernels", _kernels),
        mock.patch.object(torch, "get_num_threads", return_value=1),
        fa.use_backend("native_cpu"),
    ):
        counters = [_zeroed_counter(variant) for variant in _STEP]
        step()
    return [counter.value for counter in counters]


def _zeroed_counter(variant):
    _kernels.get(variant)
    library = ctypes.CDLL(str(cache.find(variant, toolchain.find_compiler())))
    counter = ctypes.c_longlong.in_dll(library, "calls")
    counter.value = 0
    return counter
