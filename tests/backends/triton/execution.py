"""Executes the GPU IR that Triton's compiler makes of our kernels, on CPU tensors, with ttsem.

That IR has the architecture's layouts, shared memory, pipelining and matrix instructions. An access
outside the launch's tensors, or a race between its programs, fails the test.
"""

import ctypes
import re
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
import triton
import ttsem
from ttsem import mlir, ops, pidraces, values

from benchmarks.triton_dry_run import dry_run

from .guards import guard_zones

fma_by_fractions = ops.OPS["math.fma"]


def fused_multiply_add(a, b, c):
    """In float32, rounded once. The product is exact in float64, and a sum that is rounded to odd
    there rounds to float32 as the exact sum would."""
    with np.errstate(all="ignore"):
        product, c = np.float64(a) * np.float64(b), np.float64(c)
        total = np.asarray(product + c)
        part = total - product
        error = (product - (total - part)) + (c - part)
        moves = (np.abs(error) > 0) & (total.view(np.int64) % 2 == 0)
        return np.where(moves, np.nextafter(total, error * np.inf), total).astype(np.float32)


@ops.register("math.fma")
def _fma(interpreter, op, operands):
    """ttsem's own has the same bits, but takes one element at a time and most of a test."""
    if op.result_types[0].scalar.name != "f32":
        return fma_by_fractions(interpreter, op, operands)
    return [fused_multiply_add(*operands)]


def compile_for_ttsem():
    """Makes this process's compiler stop after the GPU IR, and print that as ttsem reads it. Shared
    memory is allotted later, so every sweep takes its first configuration."""
    mlir.enable_generic_printing()
    triton.knobs.runtime.add_stages_inspection_hook = _stop_after_the_gpu_ir


def _stop_after_the_gpu_ir(backend=None, stages=None, *_):
    """Triton calls it without arguments for a key, which keeps these kernels apart in its cache."""
    if stages is None:
        return "generic GPU IR", "generic GPU IR"

    def no_binary(module, metadata):
        metadata.update(name=re.search(r'sym_name = "(\w+)"', str(module))[1], shared=0)
        return b""

    for name in stages.keys() - {"ttir", "ttgir"}:
        del stages[name]
    stages[backend.binary_ext] = no_binary


@contextmanager
def executed(architecture, **changes):
    """As `dry_run`, but calls give their results."""
    with guard_zones(), dry_run(architecture, execute, **changes) as launched:
        yield launched


@cache
def _parsed(ir):
    """Most of the text is what ttsem ignores: places in the source, and which thread holds what."""
    ir = re.sub(r" loc\(callsite.*\)$", "", ir, flags=re.MULTILINE)
    return mlir.parse(re.sub(r"(#ttg\.(?:blocked|linear|nvidia_mma))<\{[^{}]*\}>", r"\1<>", ir))


def execute(launch):
    kernel = launch.kernel
    module = _parsed(kernel.asm["ttgir"])
    arguments, parameters = launch.run_time_arguments(), module.funcs[kernel.name]
    types = [kind for _, kind in parameters.regions[0].blocks[0].args]
    scalars = [
        np.array(value.data_ptr()) if torch.is_tensor(value) else values.cast_to(np.array(value), t)
        for value, t in zip(arguments, types, strict=True)
    ]
    spans = _spans(filter(torch.is_tensor, arguments))
    memory = ttsem.Memory()
    memory.access_log, memory.access_budget = [], float("inf")
    for start, end in spans:
        raw = (ctypes.c_uint8 * (end - start)).from_address(start)
        memory.register(start, np.ctypeslib.as_array(raw))
    ttsem.Interp(module, memory, (launch.programs, 1, 1)).run_grid(kernel.name, scalars)
    race = pidraces.find_race(_without_inputs(memory.access_log, spans))
    assert race is None, f"{kernel.name}: {race}"


def _spans(tensors):
    """The ranges of addresses from each tensor's first element to its last, joined if they meet."""
    spans = []
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        start, end = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
        if spans and start < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    return spans


def _without_inputs(log, spans):
    """Reads of memory that nothing writes cannot race, and would be most of the search."""
    starts = [start for start, _ in spans]
    touched = [set(np.searchsorted(starts, [a.min(), a.max()], "right")) for _, _, _, a, *_ in log]
    written = set().union(
        *(s for s, (_, kind, *_) in zip(touched, log, strict=True) if kind != "r")
    )
    return [access for access, spans in zip(log, touched, strict=True) if spans & written]
