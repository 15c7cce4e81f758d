"""The kernel's bfloat16 products on Arm's BFDOT, under qemu where that is installed."""

import shutil
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func._backends import native_cpu
from flash_attn_func._backends.native_cpu import binding, toolchain

from ...support.tools import qkv
from .passes import PASSES

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason=f"needs {COMPILER} and {EMULATOR}",
)


def counted(words):
    return struct.pack("q", len(words) // 8) + words


def run_emulated(executable, description, tensors):
    storages = [torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in tensors]
    memory, starts = b"", []
    for storage in storages:
        starts.append(len(memory))
        memory += storage.numpy().tobytes() + bytes(-len(storage) % 8)
    offsets = [
        start + x.storage_offset() * x.itemsize for start, x in zip(starts, tensors, strict=True)
    ]
    given = b"".join(map(counted, (description, struct.pack(f"{len(offsets)}q", *offsets), memory)))
    done = subprocess.run(
        [EMULATOR, "-cpu", "max", executable], input=given, capture_output=True, check=True
    )
    written = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)
    for start, storage in zip(starts, storages, strict=True):
        storage.copy_(written[start : start + len(storage)])


@pytest.mark.usefixtures("on_native_cpu")
def test_the_error_is_below_plain_attentions(monkeypatch, set_threads, tmp_path):
    def launch(kernel, program, problem, description, tensors):
        variant = native_cpu._variant(problem)
        executable = tmp_path / str(variant)
        if not executable.exists():
            with monkeypatch.context() as on_arm:
                on_arm.setattr(toolchain.platform, "machine", lambda: "aarch64")
                on_arm.setattr(toolchain, "has_bfloat16_dot_products", lambda: True)
                on_arm.delenv(toolchain.FLAGS_VARIABLE, raising=False)
                flags = [flag for flag in toolchain.flags(variant) if flag != "-shared"]
            source = Path(__file__).with_name("run_from_stdin.cpp")
            build = [COMPILER, *flags, "-static", f"-I{toolchain.SOURCES}", source]
            subprocess.run([*build, "-o", executable], check=True)
            assert b"bfdot" in subprocess.check_output(
                ["aarch64-linux-gnu-objdump", "-d", executable]
            )
        run_emulated(executable, description, tensors)

    set_threads(1)
    monkeypatch.setattr(native_cpu, "has_bfloat16_dot_products", lambda: True)
    monkeypatch.setattr(binding, "launch", launch)
    tensors = qkv(35, 70, batch=1, heads=2, kv_heads=1, dim=19, dtype=torch.bfloat16)
    ours, plain = (
        partial(m.flash_attn_func, causal=True, return_lse=True) for m in (fa, fa.reference)
    )
    for derivative in PASSES[:4]:
        exact = derivative(plain, tuple(x.double() for x in tensors))
        results = derivative(ours, tensors), derivative(plain, tensors), exact
        for actual, rounded, expected in zip(*results, strict=True):
            assert (actual - expected).norm() <= (rounded - expected).norm()
