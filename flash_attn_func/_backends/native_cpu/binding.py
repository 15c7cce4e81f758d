"""Calls a kernel. csrc/message.h reads what this writes, and csrc/call.h explains the fields."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor

from ..._mods.program import FAULT, MOST_AXES, MOST_TENSORS, check_operands, read_program
from ..._problem import Problem, Results, captured_name, captured_position, named, term_name
from .. import dropout_hash
from . import threads
from .loading import Kernel
from .schedule import Schedule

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
_DONE, _OUT_OF_MEMORY, _BAD_OPERANDS, _POOL_FAILED, _PROGRAM_FAULT, _NEEDS_FLOATS = range(6)


_ABSENT, _PRESENT = (0,), 1
_INPUT_NAMES, _OUTPUT_NAMES = ("q", "k", "v", "mask", "slopes"), ("out", "lse")
_inputs_of, _outputs_of = attrgetter(*_INPUT_NAMES), attrgetter(*_OUTPUT_NAMES)
_layout_of = attrgetter(
    *("q_segments", "kv_segments", "q_offsets", "cu_seqlens_q", "cu_seqlens_k", "seeds"),
    *("block_table", "sequence_ids"),
)


class NeedsFloats(Exception):
    """A bfloat16 build has met a result that is not finite. The float build says what it is."""


def operands_of(problem: Problem) -> tuple[Tensor | None, ...]:
    """Every field that the kernel reads."""
    fields = sum(map(_inputs_of, problem.inputs), ())
    fields = sum(map(_outputs_of, problem.cotangents), fields) + _layout_of(problem.layout)
    if problem.cotangents:
        fields += (problem.whole_lse,)
    if problem.options.program is not None:
        names = _captured_names(problem)
        for term in problem.inputs:
            fields += tuple(map((term.captured or {}).get, names))
    return fields


def describe(
    problem: Problem, schedule: Schedule, results: Results
) -> tuple[bytes, tuple[str, ...]]:
    """All of a call but its values, and the order of its results. A summed gradient has a leading
    axis for its copies."""
    options = problem.options
    if options.program is not None:
        _check_captured(problem)
    words = [
        *threads.entry_points(),
        *(len(schedule.unit_sizes) - 2, schedule.inner_axis, schedule.shares_weights),
        *(schedule.unit_parts, schedule.row_parts, schedule.key_parts, schedule.threads),
        *schedule.unit_sizes,
        *schedule.unit_is_summed,
        len(_captured_names(problem)),
    ]
    for tensor in operands_of(problem):
        words += _ABSENT if tensor is None else _operand(tensor, is_summed=False)
    last = _INPUT_NAMES if problem.cotangents else _OUTPUT_NAMES
    names = {term_name(name, 0): name for name in last}
    names |= {
        name: name for name in last + (_captured_names(problem) if problem.cotangents else ())
    }
    for full, name in names.items():
        words += _operand(results[full], name in schedule.copies) if full in results else _ABSENT
    words += options.program_integers
    description = struct.pack(
        f"7q3d{len(words)}q",
        *schedule.longest,
        *(options.q_offset is not None, options.q_offset or 0),
        *(options.window_left, options.window_right, dropout_hash.threshold(options.dropout_p)),
        *(problem.scale, options.softcap, options.dropout_p),
        *words,
    )
    return description, tuple(filter(results.__contains__, names))


def _operand(tensor: Tensor, is_summed: bool) -> tuple[int, ...]:
    sizes, strides, copy_stride = tensor.shape, tensor.stride(), 0
    if is_summed:
        copy_stride = strides[0] if sizes[0] > 1 else 0
        sizes, strides = sizes[1:], strides[1:]
    kind = _DTYPES[tensor.dtype], tensor.itemsize, is_summed, copy_stride
    return _PRESENT, *kind, len(sizes), *sizes, *strides


def launch(
    kernel: Kernel,
    program: Kernel | None,
    problem: Problem,
    description: bytes,
    tensors: Sequence[Tensor],
) -> None:
    """`tensors` are the operands that are present, then the results."""
    floats = problem.options.program_floats
    maker = 0 if program is None else ctypes.cast(cast(Any, program), ctypes.c_void_p).value
    addresses = map(Tensor.data_ptr, tensors)
    values = struct.pack(f"{len(tensors) + 1}q{len(floats)}d", *addresses, maker, *floats)
    status = kernel(description, values)
    if status != _DONE:
        raise _error(status, problem)


def _captured_names(problem: Problem) -> tuple[str, ...]:
    """Of every position up to the last that has a tensor."""
    captured = problem.inputs[0].captured
    if captured is None:
        return ()
    count = 1 + max(captured_position(name) or 0 for name in captured)
    if count > MOST_TENSORS:
        raise _error(_BAD_OPERANDS, problem)
    return tuple(map(captured_name, range(count)))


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


def _error(status: int, problem: Problem) -> Exception:
    if status == _NEEDS_FLOATS:
        return NeedsFloats()
    if status == _OUT_OF_MEMORY:
        return MemoryError("the native_cpu kernel could not allocate its scratch memory")
    if status == _PROGRAM_FAULT:
        return IndexError(FAULT)
    if status == _BAD_OPERANDS:
        operands = named(problem.inputs[0]) | named(problem.layout)
        listed = ", ".join(f"{name} {x.dtype} {tuple(x.shape)}" for name, x in operands.items())
        return ValueError(f"the operands of a {problem.kind} pass do not fit together: {listed}")
    return RuntimeError("torch's thread pool failed to run the native_cpu kernel")
