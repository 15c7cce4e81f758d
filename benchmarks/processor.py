"""The processor: its name, its bfloat16 instructions and its peak rate."""

import ctypes
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from flash_attn_func._backends.native_cpu import toolchain

_STEPS, _TRIES = 2**25, 9  # a try takes under 0.1 s


def _model_name():
    if sys.platform == "darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(query, text=True).strip()
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)", info, re.MULTILINE))
    if len(fields) < 3:
        return fields.get("model name", platform.machine())
    # A virtual machine's name may leave out the generation.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def multiplies_bfloat16():
    try:
        return toolchain.has_bfloat16_dot_products() or toolchain.has_amx()
    except toolchain.Unavailable:
        return False


def describe():
    if toolchain.has_bfloat16_dot_products():
        bfloat16 = "native_cpu uses bfloat16 dot products"
    elif multiplies_bfloat16():
        bfloat16 = "AMX, but native_cpu uses no bfloat16 dot products"
    else:
        bfloat16 = "no bfloat16 dot products"
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{_model_name()}, {vectors}, {bfloat16}, {torch.get_num_threads()} threads"


def multiply_add_loop(real):
    flags = toolchain.flags(toolchain.Variant(real, terms=1, pullback=False))
    source = Path(__file__).with_name("peak.cpp")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/peak.so"
        files = [f"-I{toolchain.SOURCES}", source, "-o", library]
        subprocess.run([*toolchain.find_compiler(), *flags, *files], check=True)
        loop = ctypes.CDLL(library).multiply_add
    loop.argtypes, loop.restype = (ctypes.c_int, ctypes.c_float), ctypes.c_double
    return loop


def peak(dtype):
    """The instructions that native_cpu multiplies `dtype` with, and their FLOP/s on as many
    threads as torch has."""
    on_dot_products = dtype is torch.bfloat16 and toolchain.has_bfloat16_dot_products()
    loop = multiply_add_loop("bfloat16" if on_dot_products else "float")
    threads = torch.get_num_threads()

    def rate_of_a_thread(_):
        start = time.thread_time()  # so that other processes cannot lower the peak
        return loop(_STEPS, 0.0) / (time.thread_time() - start)

    with ThreadPoolExecutor(threads) as pool:
        rates = [sum(pool.map(rate_of_a_thread, range(threads))) for _ in range(_TRIES)]
    name = "bfloat16 dot products" if on_dot_products else "float32 multiply-adds"
    return name, statistics.median(rates)
