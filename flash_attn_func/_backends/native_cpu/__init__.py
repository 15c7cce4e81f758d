"""Our fused CPU kernel, compiled from csrc/ on first use. docs/native-cpu.md describes it."""

from __future__ import annotations

import torch

from ..._mods.program import stage_of
from ..._problem import Problem, Results, captured_position, features
from ..folding import run_folded
from ..protocol import Backend, Declined
from ..tiled.dmask import dropout_mask
from .binding import MOST_TERMS
from .formulas import source_of
from .loading import Kernels, is_switched_off
from .passes import launch_pass
from .toolchain import VARIANTS, Unavailable, Variant, has_amx

kernels = Kernels()
_VARIANTS = {variant[:3]: variant for variant in VARIANTS}  # faster to find than to make


def run_native(problem: Problem) -> Results:
    try:
        kernel = kernels.get(_variant(problem))
        program = None if problem.options.program is None else kernels.get(_program(problem))
    except Unavailable as error:
        raise Declined(str(error)) from None
    if not problem.return_dmask:
        return launch_pass(kernel, program, problem)
    if len(problem.batch_shape) > 1:
        return run_folded(problem, run_native)
    return launch_pass(kernel, program, problem) | {"dmask": dropout_mask(problem)}


def _unavailable(problem: Problem) -> str | None:
    if not problem.q.is_cpu:
        return f"it runs on cpu, not {problem.q.device.type}"
    obstacle = kernels.obstacle(_variant(problem))
    if obstacle is not None or problem.options.program is None:
        return obstacle
    return kernels.obstacle(_program(problem))


def _is_missed(problem: Problem) -> bool:
    is_wanted = len(problem.inputs) <= MOST_TERMS and not is_switched_off()
    return is_wanted and _unavailable(problem) is not None


def _declines(problem: Problem) -> str | None:
    if problem.layout.block_table is not None and problem.needs & {"k", "v"}:
        return "it does not add gradients into pages"
    if problem.options.program is not None and stage_of(problem).fault_needs_scores:
        return "it cannot check an index or an integer divisor that depends on the score"
    return _leaves_to_amx(problem)


def _leaves_to_amx(problem: Problem) -> str | None:
    """Leaves to torch's kernel the calls that it runs whole on bfloat16 matrix instructions."""
    if problem.q.dtype is not torch.bfloat16 or not has_amx() or len(problem.inputs) > 1:
        return None
    used = features.used_by(problem) - {"deterministic"}
    is_square = problem.q.shape[-3] == problem.k.shape[-3]
    if problem.options.window_right == 0 and problem.offset == 0 and is_square:
        used -= {"window_right", "q_offset"}
    if used or problem.options.backend == "native_cpu":
        return None
    return "torch's kernel can use this processor's bfloat16 matrix instructions"


def _variant(problem: Problem) -> Variant:
    real = "double" if problem.q.dtype is torch.float64 else "float"
    return _VARIANTS[real, len(problem.inputs), bool(problem.cotangents)]


def _program(problem: Problem) -> Variant:
    dtypes = tuple(
        (captured_position(name), term, tensor.dtype)
        for term, inputs in enumerate(problem.inputs)
        for name, tensor in (inputs.captured or {}).items()
    )
    return _variant(problem)._replace(program=source_of(stage_of(problem), dtypes))


BACKEND = Backend(
    passes=("forward", "backward", "tangent", "curvature", "higher"),
    most_terms=MOST_TERMS,
    features=features.WINDOWS
    | features.PACKING
    | features.SEGMENTS
    | features.DROPOUT
    | features.PROGRAM
    | {features.DERIVATIVE_IN_CAPTURED}
    | {"q_offsets", "block_table", "softcap", "deterministic", features.MAPPED_AXES}
    | {"mask", features.derivative_in("mask"), "slopes", features.derivative_in("slopes")},
    run=run_native,
    unavailable=_unavailable,
    is_missed=_is_missed,
    declines=_declines,
)
