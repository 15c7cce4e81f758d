"""Our fused CPU kernel, compiled from csrc/ on first use. docs/native-cpu.md describes it."""

from __future__ import annotations

import torch

from ..._mods.program import stage_of
from ..._problem import Problem, Results, captured_position, features
from ..folding import run_folded
from ..lse_limits import LARGEST_LSE
from ..protocol import Backend, Declined
from ..tiled.dmask import dropout_mask
from .binding import MOST_TERMS, NeedsFloats
from .formulas import source_of
from .loading import Kernels, is_switched_off
from .passes import launch_pass
from .toolchain import (
    BFLOAT16_VARIANTS,
    VARIANTS,
    Unavailable,
    Variant,
    has_amx,
    has_bfloat16_dot_products,
)

kernels = Kernels()
# Faster to find than to make.
_VARIANTS = {variant[:3]: variant for variant in VARIANTS + BFLOAT16_VARIANTS}
_FEWEST_BFLOAT16_ROWS = 16  # for a kv head; with fewer, coupling the keys costs more than it saves


def run_native(problem: Problem) -> Results:
    if problem.return_dmask and len(problem.batch_shape) > 1:
        return run_folded(problem, run_native)
    if problem.whole_lse is not None and _is_too_coarse(problem.whole_lse, problem.q.dtype):
        raise Declined("the lse is too large to give the weights")
    variant = _variant(problem)
    try:
        results = _run_variant(variant, problem)
    except (NeedsFloats, Declined):  # an old compiler may fail on the bfloat16 build alone
        if variant.real != "bfloat16":
            raise
        results = _run_variant(_float_variant(problem), problem)
    return results | {"dmask": dropout_mask(problem)} if problem.return_dmask else results


def _is_too_coarse(lse: torch.Tensor, dtype: torch.dtype) -> bool:
    return not lse.nan_to_num(nan=torch.inf, neginf=0.0).abs().amax().item() <= LARGEST_LSE[dtype]


def _run_variant(variant: Variant, problem: Problem) -> Results:
    try:
        kernel = kernels.get(variant)
        program = None if problem.options.program is None else kernels.get(_program(problem))
    except Unavailable as error:
        raise Declined(str(error)) from None
    return launch_pass(kernel, program, problem)


def _unavailable(problem: Problem) -> str | None:
    if not problem.q.is_cpu:
        return f"it runs on cpu, not {problem.q.device.type}"
    obstacle = kernels.obstacle(_variant(problem)) and kernels.obstacle(_float_variant(problem))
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
    if problem.earlier_terms and not _can_fuse(problem):
        return "it adds only term 0 of out, lse, dq, dk and dv, and none with score_mod or mask_mod"
    return _leaves_to_amx(problem)


def _can_fuse(problem: Problem) -> bool:
    has_other_gradients = not problem.needs <= {"q", "k", "v"}
    return problem.earlier_terms == (0,) and not has_other_gradients and not problem.options.program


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
    q = problem.q
    if q.dtype is torch.bfloat16 and has_bfloat16_dot_products():
        *_, queries, heads, _ = q.shape
        queries = min(queries, problem.options.max_seqlen_q) if problem.packed else queries
        if queries * heads >= _FEWEST_BFLOAT16_ROWS * problem.k.shape[-2]:
            return _VARIANTS["bfloat16", len(problem.inputs), bool(problem.cotangents)]
    return _float_variant(problem)


def _float_variant(problem: Problem) -> Variant:
    real = "double" if problem.q.dtype is torch.float64 else "float"
    return _VARIANTS[real, len(problem.inputs), bool(problem.cotangents)]


def _program(problem: Problem) -> Variant:
    dtypes = tuple(
        (captured_position(name), term, tensor.dtype)
        for term, inputs in enumerate(problem.inputs)
        for name, tensor in (inputs.captured or {}).items()
    )
    return _float_variant(problem)._replace(program=source_of(stage_of(problem), dtypes))


BACKEND = Backend(
    passes=("forward", "backward", "tangent", "curvature", "higher"),
    most_terms=MOST_TERMS,
    features=features.WINDOWS
    | features.PACKING
    | features.SEGMENTS
    | features.DROPOUT
    | features.PROGRAM
    | {features.DERIVATIVE_IN_CAPTURED}
    | {"q_offsets", "block_table", "softcap", "deterministic"}
    | {features.MAPPED_AXES, features.SEVERAL_TERMS, features.WHOLE_LSE}
    | {"mask", features.derivative_in("mask"), "slopes", features.derivative_in("slopes")},
    run=run_native,
    unavailable=_unavailable,
    is_missed=_is_missed,
    declines=_declines,
)
