"""Our fused CPU kernel, compiled from csrc/ on first use. docs/native-cpu.md describes it."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._problem import Problem, Results, accumulation_dtype, features
from ..folding import run_folded
from ..protocol import Backend, Declined
from ..tiled.dmask import dropout_mask
from .binding import MOST_TERMS, launch
from .loading import Kernel, Kernels
from .schedule import Schedule, plan
from .toolchain import Unavailable, Variant, has_amx

kernels = Kernels()


def run_native(problem: Problem) -> Results:
    try:
        kernel = kernels.get(_variant(problem))
    except Unavailable as error:
        raise Declined(str(error)) from None
    if problem.cotangents:
        return _gradients(kernel, problem)
    if not problem.return_dmask:
        return _outputs(kernel, problem)
    if len(problem.batch_shape) > 1:
        return run_folded(problem, run_native)
    return _outputs(kernel, problem) | {"dmask": dropout_mask(problem)}


def _unavailable(problem: Problem) -> str | None:
    if not problem.q.is_cpu:
        return f"it runs on cpu, not {problem.q.device.type}"
    return kernels.obstacle(_variant(problem))


def _declines(problem: Problem) -> str | None:
    """Leaves to torch's kernel the calls that it runs whole on bfloat16 matrix instructions."""
    if problem.q.dtype is not torch.bfloat16 or not has_amx() or len(problem.inputs) > 1:
        return None
    used = features.used_by(problem) - {"deterministic"}
    if problem.options.window_right == 0 and problem.offset == 0:
        used -= {"window_right", "q_offset"}
    if used or problem.options.backend == "native_cpu":
        return None
    return "torch's kernel can use this processor's bfloat16 matrix instructions"


def _variant(problem: Problem) -> Variant:
    real = "double" if problem.q.dtype is torch.float64 else "float"
    return Variant(real, len(problem.inputs), bool(problem.cotangents))


def _outputs(kernel: Kernel, problem: Problem) -> Results:
    # The kernel never visits a token that is in no sequence.
    results = problem.blank_results() if problem.packed else problem.new_results(torch.empty)
    launch(kernel, problem, plan(problem), results)
    return results


def _gradients(kernel: Kernel, problem: Problem) -> Results:
    schedule = plan(problem)
    results = {name: _new_gradient(problem, name, schedule) for name in problem.needs}
    launch(kernel, problem, schedule, results)
    for name, copies in schedule.copies.items():
        total = results[name].sum(0) if copies > 1 else results[name][0]
        results[name] = total.to(getattr(problem, name).dtype)
    return results


def _new_gradient(problem: Problem, name: str, schedule: Schedule) -> Tensor:
    operand: Tensor = getattr(problem, name)
    if name in schedule.copies:
        # A slope's gradient is one long sum, of a number for each row.
        dtype = torch.float64 if name == "slopes" else accumulation_dtype(problem.q.dtype)
        return operand.new_zeros((schedule.copies[name], *operand.shape), dtype=dtype)
    return operand.new_zeros(operand.shape) if problem.packed else operand.new_empty(operand.shape)


BACKEND = Backend(
    passes=("forward", "backward", "tangent", "curvature", "higher"),
    most_terms=MOST_TERMS,
    features=features.WINDOWS
    | features.PACKING
    | features.SEGMENTS
    | features.DROPOUT
    | {"q_offsets", "softcap", "deterministic", features.MAPPED_AXES}
    | {"mask", features.derivative_in("mask"), "slopes", features.derivative_in("slopes")},
    run=run_native,
    unavailable=_unavailable,
    declines=_declines,
)
