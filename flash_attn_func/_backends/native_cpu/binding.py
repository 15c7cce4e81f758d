"""Calls a kernel. The structures mirror csrc/call.h, which says what their fields mean."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Mapping
from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from ..._problem import Problem, named
from .. import dropout_hash
from . import threads
from .loading import Kernel
from .schedule import Schedule, longest

_DTYPES = {
    torch.bool: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float32: 3,
    torch.float64: 4,
    torch.int32: 5,
    torch.int64: 6,
}
MOST_TERMS = 4
_DONE, _OUT_OF_MEMORY, _BAD_OPERANDS = range(3)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Inputs(ctypes.Structure):
    _fields_ = _fields(c_void_p, "q k v mask slopes")


class _Outputs(ctypes.Structure):
    _fields_ = _fields(c_void_p, "out lse")


class _Layout(ctypes.Structure):
    _fields_ = _fields(c_void_p, "q_segments kv_segments q_offsets cu_seqlens_q cu_seqlens_k seeds")


class _Options(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "longest_q longest_k has_q_offset q_offset window_left window_right"),
        *_fields(c_int64, "dropout_threshold"),
        *_fields(c_double, "scale softcap dropout_p"),
    )


class _Schedule(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "unit_sizes unit_is_summed"),
        *_fields(c_int64, "batch_axes inner_axis shares_weights unit_parts row_parts threads"),
    )


class _ThreadPool(ctypes.Structure):
    _fields_ = _fields(c_void_p, "torch_parallel_for gomp_parallel")


class _Call(ctypes.Structure):
    _fields_ = (
        ("inputs", _Inputs * MOST_TERMS),
        ("cotangents", _Outputs * MOST_TERMS),
        ("layout", _Layout),
        ("outputs", _Outputs),
        ("gradients", _Inputs),
        ("options", _Options),
        ("schedule", _Schedule),
        ("pool", _ThreadPool),
    )


class _Memory:
    """Keeps alive the memory that a call points to."""

    def __init__(self) -> None:
        self._kept: list[object] = []

    def integers(self, values: tuple[int, ...]) -> int:
        memory = array("q", values)
        self._kept.append(memory)
        return memory.buffer_info()[0]

    def operand(self, tensor: Tensor, is_summed: bool = False) -> int:
        """A summed gradient has a leading axis for its copies."""
        if tensor.is_neg():  # a lazy sign, which is not in the tensor's memory
            tensor = tensor.resolve_neg()
            self._kept.append(tensor)
        sizes, strides, copy_stride = tensor.shape, tensor.stride(), 0
        if is_summed:
            copy_stride = strides[0] if sizes[0] > 1 else 0
            sizes, strides = sizes[1:], strides[1:]
        kind = _DTYPES[tensor.dtype], tensor.itemsize, len(sizes), is_summed, copy_stride
        return self.integers((tensor.data_ptr(), *kind, *sizes, *strides))

    def point(self, structure: ctypes.Structure, tensors: object) -> None:
        for name, *_ in structure._fields_:
            tensor = getattr(tensors, name)
            if tensor is not None:
                setattr(structure, name, self.operand(tensor))


def launch(
    kernel: Kernel, problem: Problem, schedule: Schedule, results: Mapping[str, Tensor]
) -> None:
    call, memory, options = _Call(), _Memory(), problem.options
    for term, inputs in enumerate(problem.inputs):
        memory.point(call.inputs[term], inputs)
    for term, cotangents in enumerate(problem.cotangents):
        memory.point(call.cotangents[term], cotangents)
    memory.point(call.layout, problem.layout)
    targets = call.gradients if problem.cotangents else call.outputs
    for name, result in results.items():
        setattr(targets, name, memory.operand(result, is_summed=name in schedule.copies))

    longest_q, longest_k = longest(problem)
    call.options = _Options(
        longest_q=longest_q,
        longest_k=longest_k,
        has_q_offset=options.q_offset is not None,
        q_offset=options.q_offset or 0,
        window_left=options.window_left,
        window_right=options.window_right,
        dropout_threshold=dropout_hash.threshold(options.dropout_p),
        scale=problem.scale,
        softcap=options.softcap,
        dropout_p=options.dropout_p,
    )
    call.schedule = _Schedule(
        unit_sizes=memory.integers(schedule.unit_sizes),
        unit_is_summed=memory.integers(schedule.unit_is_summed),
        batch_axes=problem.q.dim() - 3,
        inner_axis=schedule.inner_axis,
        shares_weights=schedule.shares_weights,
        unit_parts=schedule.unit_parts,
        row_parts=schedule.row_parts,
        threads=schedule.threads,
    )
    call.pool = _ThreadPool(*threads.entry_points())

    status = kernel(ctypes.byref(call))
    if status == _OUT_OF_MEMORY:
        raise MemoryError("the native_cpu kernel could not allocate its scratch memory")
    if status == _BAD_OPERANDS:
        operands = named(problem.inputs[0]) | named(problem.layout)
        listed = ", ".join(f"{name} {x.dtype} {tuple(x.shape)}" for name, x in operands.items())
        raise ValueError(f"the operands of a {problem.kind} pass do not fit together: {listed}")
    if status != _DONE:
        raise RuntimeError("torch's thread pool failed to run the native_cpu kernel")
