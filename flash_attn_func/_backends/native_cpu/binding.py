"""Calls a kernel. The structures mirror csrc/call.h, which says what their fields mean."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import Any, cast

import torch
from torch import Tensor

from ..._mods.program import FAULT, MOST_AXES, MOST_TENSORS, check_operands, read_program
from ..._problem import Problem, captured_position, named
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
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16), 7),
}
MOST_TERMS = 4
_DONE, _OUT_OF_MEMORY, _BAD_OPERANDS, _POOL_FAILED, _PROGRAM_FAULT = range(5)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Inputs(ctypes.Structure):
    _fields_ = _fields(c_void_p, "q k v mask slopes")


class _Outputs(ctypes.Structure):
    _fields_ = _fields(c_void_p, "out lse")


class _Layout(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "q_segments kv_segments q_offsets cu_seqlens_q cu_seqlens_k seeds"),
        *_fields(c_void_p, "block_table sequence_ids"),
    )


class _Options(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "longest_q longest_k has_q_offset q_offset window_left window_right"),
        *_fields(c_int64, "dropout_threshold"),
        *_fields(c_double, "scale softcap dropout_p"),
    )


class _Schedule(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "unit_sizes unit_is_summed"),
        *_fields(c_int64, "batch_axes inner_axis shares_weights"),
        *_fields(c_int64, "unit_parts row_parts key_parts threads"),
    )


class _ThreadPool(ctypes.Structure):
    _fields_ = _fields(c_void_p, "torch_parallel_for gomp_parallel")


class _ProgramCall(ctypes.Structure):
    _fields_ = (
        ("make", c_void_p),
        ("captured", c_void_p * MOST_TENSORS * MOST_TERMS),
        ("gradients", c_void_p * MOST_TENSORS),
        *_fields(c_void_p, "floats integers"),
    )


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
        ("program", c_void_p),
    )


def operands_of(problem: Problem) -> tuple[Tensor | None, ...]:
    """Every field that the kernel reads, in one fixed order."""
    groups: Any = (*problem.inputs, *problem.cotangents, problem.layout)
    if problem.options.program is not None:
        return tuple(tensor for group in groups for tensor in named(group).values())
    return sum(groups, ())


class Call:
    """Describes a pass to the kernel. It can be launched again on other tensors of the same
    shapes, strides and dtypes, by one thread at a time."""

    def __init__(
        self,
        problem: Problem,
        program: Kernel | None,
        schedule: Schedule,
        results: Mapping[str, Tensor],
    ) -> None:
        self.schedule = schedule
        self._fields = fields = _Call()
        self._operands: list[array[int]] = []  # in the order of `operands_of`, then the results
        groups: list[tuple[Any, Any]] = [*zip(fields.inputs, problem.inputs, strict=False)]
        groups += [*zip(fields.cotangents, problem.cotangents, strict=False)]
        if program is not None:
            self._describe_program(problem, program)
        for term, (structure, group) in enumerate((*groups, (fields.layout, problem.layout))):
            for name, tensor in named(group).items():
                operand = self._describe(tensor, is_summed=False)
                if (position := captured_position(name)) is None:
                    setattr(structure, name, operand)
                else:
                    self._program.captured[term][position] = operand
        targets = fields.gradients if problem.cotangents else fields.outputs
        for name, result in results.items():
            operand = self._describe(result, is_summed=name in schedule.copies)
            if (position := captured_position(name)) is None:
                setattr(targets, name, operand)
            else:
                self._program.gradients[position] = operand

        self._units = array("q", schedule.unit_sizes), array("q", schedule.unit_is_summed)
        fields.options = _options(problem)
        fields.schedule = _Schedule(
            unit_sizes=_address(self._units[0]),
            unit_is_summed=_address(self._units[1]),
            batch_axes=problem.q.dim() - 3,
            inner_axis=schedule.inner_axis,
            shares_weights=schedule.shares_weights,
            unit_parts=schedule.unit_parts,
            row_parts=schedule.row_parts,
            key_parts=schedule.key_parts,
            threads=schedule.threads,
        )
        fields.pool = _ThreadPool(*threads.entry_points())

    def _describe_program(self, problem: Problem, program: Kernel) -> None:
        _check_captured(problem)
        options = problem.options
        self._numbers = array("d", options.program_floats), array("q", options.program_integers)
        self._program = _ProgramCall(
            make=ctypes.cast(cast(Any, program), c_void_p),
            floats=_address(self._numbers[0]),
            integers=_address(self._numbers[1]),
        )
        self._fields.program = ctypes.addressof(self._program)

    def _describe(self, tensor: Tensor, is_summed: bool) -> int:
        """An Operand without its data. A summed gradient has a leading axis for its copies."""
        sizes, strides, copy_stride = tensor.shape, tensor.stride(), 0
        if is_summed:
            copy_stride = strides[0] if sizes[0] > 1 else 0
            sizes, strides = sizes[1:], strides[1:]
        kind = _DTYPES[tensor.dtype], tensor.itemsize, len(sizes), is_summed, copy_stride
        self._operands.append(array("q", (0, *kind, *sizes, *strides)))
        return _address(self._operands[-1])

    def launch(self, kernel: Kernel, problem: Problem, tensors: Sequence[Tensor]) -> None:
        """`tensors` are the operands that are present, then the results."""
        for operand, tensor in zip(self._operands, tensors, strict=True):
            operand[0] = tensor.data_ptr()
        status = kernel(ctypes.byref(self._fields))
        if status != _DONE:
            raise _error(status, problem)


def _address(numbers: array[Any]) -> int:
    return numbers.buffer_info()[0]


def _check_captured(problem: Problem) -> None:
    """What csrc/shapes.h does for the other operands."""
    assert problem.options.program is not None
    check_operands(problem, read_program(problem.options.program))
    batch, values = problem.batch_shape, problem.inputs[0].captured or {}
    for term in problem.inputs:
        for name, x in (term.captured or {}).items():
            value, rows = values.get(name), x.shape[: len(batch)]
            if (
                value is None
                or not len(batch) <= x.dim() <= len(batch) + MOST_AXES
                or x.shape[len(batch) :] != value.shape[len(batch) :]
                or any(own == 0 or full % own for own, full in zip(rows, batch, strict=True))
            ):
                raise _error(_BAD_OPERANDS, problem)


def _options(problem: Problem) -> _Options:
    options = problem.options
    longest_q, longest_k = longest(problem)
    return _Options(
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


def _error(status: int, problem: Problem) -> Exception:
    if status == _OUT_OF_MEMORY:
        return MemoryError("the native_cpu kernel could not allocate its scratch memory")
    if status == _PROGRAM_FAULT:
        return IndexError(FAULT)
    if status == _BAD_OPERANDS:
        operands = named(problem.inputs[0]) | named(problem.layout)
        listed = ", ".join(f"{name} {x.dtype} {tuple(x.shape)}" for name, x in operands.items())
        return ValueError(f"the operands of a {problem.kind} pass do not fit together: {listed}")
    return RuntimeError("torch's thread pool failed to run the native_cpu kernel")
