"""Compiles what the Triton back end would launch on a GPU, without one.

A stand-in for Triton's driver names the architecture and its shared memory, and launches nothing.
The rest is real: the public call, the choice of a binary, and Triton's compiler.
"""

from contextlib import contextmanager, nullcontext
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import flash_attn_func as fa
from flash_attn_func._backends.triton import configs, launch, target
from flash_attn_func._backends.triton.sweeps import Sweeps

from .triton_unfused import unfused

SWEEPING = "forward", "tangent", "fused_tangent", "pullback"


class Gpu(NamedTuple):
    architecture: str
    processors: int
    shared_memory: int  # the most that one block can ask for, in bytes


GPUS = {
    gpu.architecture: gpu
    for gpu in (
        Gpu("sm80", 108, 163 * 1024),  # A100
        Gpu("sm86", 84, 99 * 1024),  # A40
        Gpu("sm90", 132, 227 * 1024),  # H100
        Gpu("sm100", 148, 227 * 1024),  # B200
        Gpu("gfx942", 304, 64 * 1024),  # MI300X
        Gpu("gfx950", 256, 160 * 1024),  # MI355X
    )
}


class Launch(NamedTuple):
    kernel: CompiledKernel
    programs: int
    arguments: tuple  # as Triton's launcher gets them

    def run_time_arguments(self):
        """Those that the binary takes, out of their groups."""
        kinds = tree_leaves(list(self.kernel.src.signature.values()))
        pairs = zip(kinds, tree_leaves(self.arguments), strict=True)
        return [value for kind, value in pairs if kind != "constexpr"]


class _Driver:
    def __init__(self, gpu, on_launch):
        self.gpu, self.on_launch, self.utils = gpu, on_launch, self

    def get_current_device(self):
        return self.gpu  # Triton keeps kernels and limits by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        name = self.gpu.architecture
        if name.startswith("gfx"):
            return GPUTarget("hip", name, 64)
        return GPUTarget("cuda", int(name.removeprefix("sm")), 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": self.gpu.shared_memory}

    def load_binary(self, *arguments):
        """Module, function, registers, spills and, in later versions, the most threads."""
        return (object(), object(), 0, 0, 1024)[: 5 if target.triton_version() >= (3, 4) else 4]

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launcher(programs, y, z, stream, function, packed, kernel, enter, leave, *arguments):
            assert y == z == 1
            triton.runtime.driver.active.on_launch(Launch(kernel, programs, arguments))

        return launcher


@contextmanager
def dry_run(architecture, execute=None, **changes):
    """Calls on CPU tensors compile for this GPU. They give garbage, unless `execute` carries out
    each Launch. Yields the launched kernels. `changes` are to the fields of its Gpu.

    The stand-in stays Triton's driver afterwards, so use a process that needs no other.
    """
    gpu, launched = GPUS[architecture]._replace(**changes), []

    def on_launch(launch):
        launched.append(launch.kernel)
        if execute:
            execute(launch)

    triton.runtime.driver.set_active(_Driver(gpu, on_launch))
    found = target.Target(architecture, gpu.processors)
    with (
        # A launcher gets this method's result, and otherwise not the kernel.
        mock.patch.object(CompiledKernel, "launch_metadata", lambda kernel, *arguments: kernel),
        mock.patch.multiple(target, of=lambda device: found),
        mock.patch.multiple(launch, _binaries={}, _failures={}),
    ):
        yield launched


def differentiate(kind, q, k, v, learned=None, **options):
    """Run a pass, and those that it follows, on the Triton back end. `learned` holds the options to
    differentiate in as well."""
    inputs = {"q": q, "k": k, "v": v} | (learned or {})

    def attend(*tensors):
        function = fa.flash_attn_varlen_func if "cu_seqlens_q" in options else fa.flash_attn_func
        with fa.use_backend("triton"):
            return function(**dict(zip(inputs, tensors, strict=True)), **options)

    def gradients(*tensors):
        results, pullback = torch.func.vjp(attend, *tensors)
        return pullback(results)

    function = attend if kind in ("forward", "tangent") else gradients
    primals = tuple(inputs.values())
    if kind in ("forward", "backward"):
        return function(*primals)
    return torch.func.jvp(function, primals, primals)


def kind_of(sweep):
    return sweep.removeprefix("fused ").split()[0]


def compile_sweep(sweep, config, architecture, dtype, dim, **options):
    """The kernels of one sweep in one configuration, whether or not they fit the GPU."""
    run = Sweeps.run

    def only_this_sweep(self, name, kernel, arguments, *others, **named):
        if name == sweep and not arguments["only_suspects"]:  # which repeats a binary
            run(self, name, kernel, arguments, *others, **named)

    tensors = (torch.zeros(1, 64, 2, dim, dtype=dtype) for _ in range(3))
    with (
        dry_run(architecture, shared_memory=2**30) as launched,
        mock.patch.object(configs, "candidates", return_value=[config]),
        mock.patch.multiple(Sweeps, run=only_this_sweep, run_small=mock.DEFAULT),
        nullcontext() if sweep in configs.FUSED_SWEEPS else unfused(),
    ):
        differentiate(kind_of(sweep), *tensors, **options)
    return launched
