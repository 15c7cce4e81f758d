"""torch's fused CPU kernel. Whatever it cannot express becomes a bias over the live tiles."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ..._problem import Problem, Results, accumulation_dtype, features
from ..._torch_internals.cpu_attention import (
    CPU_FLASH_HAS_GQA,
    cpu_flash_backward,
    cpu_flash_forward,
    cpu_multiplies_natively,
)
from ..._torch_internals.lookup import require
from .. import tiled
from ..conform import run_conformed
from ..pieces import run_in_pieces
from ..protocol import Backend
from .calls import run_in_tiles, run_whole
from .limits import lse_is_too_coarse, may_have_lost_nan
from .plans import cutting_causal_pays, one_call_is_causal

require(cpu_flash_forward, cpu_flash_backward)


def _unavailable(problem: Problem) -> str | None:
    return None if problem.q.is_cpu else f"it runs on cpu, not {problem.q.device.type}"


def _run_aten_cpu(problem: Problem) -> Results:
    """Only values show the kernel's limits, so the tiled engine takes over even when forced."""
    if problem.cotangents and lse_is_too_coarse(problem):
        return tiled.run_tiled(problem)
    results = run_in_pieces(problem, _run_dense)
    if not problem.cotangents and may_have_lost_nan(problem, results["lse"]):
        return tiled.run_tiled(problem)
    return results


def _run_dense(problem: Problem) -> Results:
    dtype, wide = problem.q.dtype, accumulation_dtype(problem.q.dtype)
    is_causal = one_call_is_causal(problem)
    native_half = dtype is not wide and is_causal is not None and cpu_multiplies_natively(dtype)
    kernel: Callable[[Problem], Results] = run_in_tiles
    if is_causal is not None and (native_half or not (is_causal and cutting_causal_pays(problem))):
        kernel = partial(run_whole, is_causal=is_causal)
    repeats = 1 if CPU_FLASH_HAS_GQA else problem.q.shape[2] // problem.k.shape[2]
    if repeats == 1 and (dtype is wide or native_half):
        return run_conformed(problem, kernel, 1)

    # A half type is widened where results are summed, or where the processor would emulate it.
    def for_keys(tensor: Tensor) -> Tensor:
        return tensor.to(wide) if repeats == 1 else tensor.to(wide).repeat_interleave(repeats, 2)

    problem = problem.map_tensors(
        rows=lambda t: t.to(wide),
        keys=for_keys,
    )
    results = run_conformed(problem, kernel, 1)
    if not problem.cotangents:
        return results | {"out": results["out"].to(dtype)}
    for name in problem.needs - {"q"}:
        results[name] = results[name].unflatten(2, (-1, repeats)).sum(3)
    return {name: gradient.to(dtype) for name, gradient in results.items()}


BACKEND = Backend(
    passes=("forward", "backward"),
    features=features.WINDOWS
    | features.PACKING
    | features.SEGMENTS
    | {"q_offsets", "mask", "slopes", "deterministic"},
    run=_run_aten_cpu,
    unavailable=_unavailable,
)
