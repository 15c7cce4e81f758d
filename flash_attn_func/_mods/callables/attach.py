"""Puts a recording into a problem."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._problem import Problem, accumulation_dtype, captured_name
from ..._problem.keeping import savable, unexpanded
from ..._torch_internals import is_ordinary_type
from ..._torch_internals.subclasses import overrides_nothing
from ..program import MOST_AXES, MOST_TENSORS, STORED_DTYPES
from .recording import Recording
from .translation import translate

_STORED = frozenset().union(*STORED_DTYPES.values())


def with_program(problem: Problem, recording: Recording) -> Problem:
    q, dtype = problem.q, accumulation_dtype(problem.q.dtype)
    recording = recording.with_symbolic_floats_captured(q.device).with_tensors_stacked_to_fit()
    translation = translate(recording.steps, recording.results, dtype, torch.get_default_dtype())
    if len(translation.tensors) > MOST_TENSORS:
        raise ValueError(
            f"score_mod and mask_mod may capture {MOST_TENSORS} tensors that differ in shape or "
            f"dtype, got {len(translation.tensors)}"
        )
    if translation.text is None:
        return problem
    captured = {
        captured_name(position): _as_operand(recording.tensors[source], q)
        for position, source in enumerate(translation.tensors)
    }
    problem = problem.with_inputs(captured=captured or None).with_options(
        program=translation.text,
        program_floats=tuple(recording.floats),
        program_integers=tuple(map(_as_int64, recording.integers)),
    )
    if not translation.reads_batch:
        return problem
    offsets = problem.layout.cu_seqlens_q
    shape = q.shape[0], 1 if offsets is None else offsets.shape[1] - 1
    ids = torch.arange(shape[0] * shape[1], device=q.device).view(shape)
    return problem._replace(layout=problem.layout._replace(sequence_ids=ids))


def _as_int64(number: int) -> int:
    if type(number) is int and not -(2**63) <= number < 2**63:
        raise ValueError(f"an integer in score_mod or mask_mod must fit 64 bits, got {number}")
    return number


def _as_operand(tensor: Tensor, q: Tensor) -> Tensor:
    if tensor.is_meta and not q.is_meta:
        raise ValueError(
            "score_mod or mask_mod uses a tensor on the meta device, as it does if it passes an "
            "argument to code that cannot be recorded, such as a scripted or compiled function"
        )
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    if not (is_dense and (is_ordinary_type(tensor) or overrides_nothing(tensor))):
        raise TypeError(
            "score_mod and mask_mod may capture only plain, dense tensors, "
            f"got a {type(tensor).__name__} with layout {tensor.layout}"
        )
    if tensor.dim() > MOST_AXES:
        raise ValueError(
            f"score_mod and mask_mod may capture tensors of up to {MOST_AXES} axes, "
            f"got shape {tuple(tensor.shape)}"
        )
    dtype = tensor.dtype
    if dtype not in _STORED:
        dtype = torch.float32 if dtype.is_floating_point else torch.int64
    if dtype is not tensor.dtype or tensor.device != q.device:
        tensor = unexpanded(tensor).to(q.device, dtype).expand(tensor.shape)
    return savable(tensor).unsqueeze(0)
