"""Compiles what the Triton back end would launch on a GPU, without one.

A stand-in for Triton's driver names the architecture and its shared memory, and launches nothing.
The rest is real: the public call, Triton's specialisation of the arguments, and its compiler.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import flash_attn_func as fa
from flash_attn_func._backends.triton import configs, launch, target

# The most that one block can ask for, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
_CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


class Resources(NamedTuple):
    shared: int  # bytes in a block
    registers: int  # in a thread
    spilled: int  # bytes of stack in a thread
    product: str | None  # the tensor-core instruction


class _Driver:
    def __init__(self, capability, shared_memory):
        self.capability, self.shared_memory, self.utils = capability, shared_memory, self

    def get_current_device(self):
        return self.capability, self.shared_memory  # Triton keeps kernels and limits by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_memory}

    def load_binary(self, *arguments):
        """Module, function, registers, spills and, in later versions, the most threads."""
        return (object(), object(), 0, 0, 1024)[: 5 if TRITON >= (3, 4) else 4]

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None


@contextmanager
def dry_run(capability, shared_memory=None):
    """Calls on CPU tensors compile for this GPU and give garbage. Yields the launched kernels.

    The stand-in stays Triton's driver afterwards, so use a process that needs no other.
    """
    triton.runtime.driver.set_active(
        _Driver(capability, shared_memory or SHARED_MEMORY[capability])
    )
    launched, run = [], JITFunction.run

    def recording(*arguments, **named):
        launched.append(run(*arguments, **named))

    with (
        mock.patch.object(JITFunction, "run", recording),
        mock.patch.object(target, "capability", return_value=capability),
        mock.patch.dict(launch._failed, clear=True),
    ):
        yield launched


def differentiate(kind, q, k, v, **options):
    """Run a pass, and those that it follows, on the Triton back end."""

    def attend(*tensors):
        function = fa.flash_attn_varlen_func if "cu_seqlens_q" in options else fa.flash_attn_func
        with fa.use_backend("triton"):
            return function(*tensors, **options)

    def gradients(*tensors):
        results, pullback = torch.func.vjp(attend, *tensors)
        return pullback(results)

    function = attend if kind in ("forward", "tangent") else gradients
    if kind in ("forward", "backward"):
        return function(q, k, v)
    return torch.func.jvp(function, (q, k, v), (q, k, v))


def compile_sweep(sweep, config, capability, dtype, dim, **options):
    """The kernels of one sweep in one configuration, whether or not they fit the GPU."""
    run = launch.Sweeps.run

    def only_this_sweep(self, name, *arguments):
        if name == sweep:
            run(self, name, *arguments)

    tensors = (torch.zeros(1, 64, 2, dim, dtype=dtype) for _ in range(3))
    with (
        dry_run(capability, shared_memory=2**30) as launched,
        mock.patch.object(configs, "candidates", return_value=[config]),
        mock.patch.object(launch.Sweeps, "run", only_this_sweep),
    ):
        differentiate(sweep.split()[0], *tensors, **options)
    return [kernel for kernel in launched if kernel.name not in ("row_deltas", "survey")]


def resources(kernels):
    """The most that any of these compiled kernels takes."""
    usages = [_usage(kernel) for kernel in kernels]
    product = re.search(r"tcgen05\.mma|wgmma|mma\.sync", kernels[0].asm["ptx"])
    return Resources(
        max(kernel.metadata.shared for kernel in kernels),
        max(usage.registers for usage in usages),
        max(usage.stack for usage in usages),
        product and product[0],
    )


def _usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output([_CUOBJDUMP, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    return SimpleNamespace(registers=registers, stack=stack)
