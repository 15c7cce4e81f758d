"""Runs the GPU check over the simulators, with a failure of each kind planted in them.

    python -m tests.benchmarks.gpu_check_rehearsal --output FOLDER [options of gpu_check]

Each worker imports this module, and so gets the same simulators and faults. With QUICK_REHEARSAL
set, the cases are short, workers are forked, and a hang reaches its time limit at once.
"""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import torch

from benchmarks import gpu_targets
from benchmarks.gpu_check import cases, jobs, stages, workers
from flash_attn_func._backends import registry, selection, tiled, triton
from flash_attn_func._backends.probe import verdicts
from flash_attn_func._backends.vendor import mending
from flash_attn_func._diagnostics import measure

from ..simulators import simulated_gpu
from ..support.probing import trusting
from .tf32 import with_tf32

IS_QUICK = "QUICK_REHEARSAL" in os.environ
# Those of a machine without flash-attn.
SIMULATED = [name for name in registry.AUTOMATIC["cuda"] if name.startswith("aten_")]

_context = {"is_broken": False}
_hanging_process = multiprocessing.RawValue("i", 0)


def _with_faults(run):
    """A crash, a hang and a broken context, each in the backward pass of one case."""

    def faulty(problem):
        if problem.kind == "backward" and os.environ[verdicts.VARIABLE] == "0":
            if problem.cotangents[0].lse is not None and problem.options.window_right == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if problem.options.window_left >= 0 > problem.options.window_right:
                _hanging_process.value = os.getpid()
                time.sleep(3600)
            _context["is_broken"] = problem.k.shape[2] == 1
        return run(problem)

    return faulty


def _failing_once_broken(run):
    def guarded(problem):
        if _context["is_broken"]:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return run(problem)

    return guarded


def _mend(problem, results, *limits):
    """The tiled engine stands in for the Triton kernels that redo a vendor's large scores."""
    lse = problem.saved.lse if problem.cotangents else results["lse"]
    return tiled.run_tiled(problem) if lse.nan_to_num(0, 0, 0).abs().max() > 2**15 else {}


def _simulate(stack):
    triton.mend = _mend
    mending.selection = SimpleNamespace(why_not_after_probe=lambda name, problem: None)
    stack.enter_context(simulated_gpu(*SIMULATED))
    stack.enter_context(trusting("aten_efficient", "misplaces"))
    for backend in map(selection.load, (*SIMULATED, "tiled")):
        backend.run = _failing_once_broken(backend.run)
    selection.load("aten_flash").run = _with_faults(selection.load("aten_flash").run)
    verdicts.DEVICES.add("cpu")
    os.environ["FLASH_ATTN_FUNC_NATIVE_CPU"] = "0"
    measure.expected_of = with_tf32(measure.expected_of)
    jobs.ROUNDS = 1
    gpu_targets.BATCH, gpu_targets.WIDTH = 1, 128
    gpu_targets.TOKENS = gpu_targets.CHECKED_TOKENS = 32


def _shorten():
    def elapsed(worker):
        return 1e9 if worker.process.pid == _hanging_process.value else 0.0

    workers._Worker.elapsed = property(elapsed)
    cases.EVEN, cases.SHORT, cases.LONG, cases.HALF_TILE, cases.HEADS = 32, 21, 37, 64, 4
    # What torch imports on first use, which forked workers then share.
    torch.func.jvp(torch.func.grad(torch.sin), (torch.ones(()),), (torch.ones(()),))


_simulation = ExitStack()
_simulate(_simulation)

if __name__ == "__main__":
    if IS_QUICK:
        _shorten()
    sys.exit(stages.main(["--device=cpu", *sys.argv[1:]], "fork" if IS_QUICK else "spawn"))
