"""torch's fused CPU kernel. Whatever it cannot express becomes a bias over the live tiles."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ..._problem import Pass, Problem, Tensors, accumulation_dtype, present, unchanged
from ..._torch_internals import CPU_FLASH_HAS_GQA, cpu_multiplies_natively
from .. import tiled
from ..conform import run_conformed
from ..pieces import run_in_pieces
from .calls import run_in_tiles, run_whole
from .limits import lse_is_too_coarse, may_have_lost_nan
from .plans import cutting_causal_pays, one_call_is_causal

PASSES: tuple[Pass, ...] = ("forward", "backward")
KERNEL_DROPOUT = False


def declines(problem: Problem) -> str | None:
    if not problem.q.is_cpu:
        return f"it runs on cpu, not {problem.q.device.type}"
    if problem.options.softcap:
        return "it has no softcap"
    if problem.options.dropout_p:
        return "it has no dropout"
    if any(problem.needs[3:]):
        return "it has no gradient for attn_mask or alibi_slopes"
    return None


def run(problem: Problem) -> Tensors:
    """Only values show the kernel's limits, so the tiled engine takes over even when forced."""
    if problem.cotangents and lse_is_too_coarse(problem):
        return tiled.run(problem)
    results = run_in_pieces(problem, _run_dense)
    if not problem.cotangents and may_have_lost_nan(problem, present(results[1])):
        return tiled.run(problem)
    return results


def _run_dense(problem: Problem) -> Tensors:
    dtype, wide = problem.q.dtype, accumulation_dtype(problem.q.dtype)
    is_causal = one_call_is_causal(problem)
    native_half = dtype is not wide and is_causal is not None and cpu_multiplies_natively(dtype)
    kernel: Callable[[Problem], Tensors] = run_in_tiles
    if is_causal is not None and (native_half or not (is_causal and cutting_causal_pays(problem))):
        kernel = partial(run_whole, is_causal=is_causal)
    repeats = 1 if CPU_FLASH_HAS_GQA else problem.q.shape[2] // problem.k.shape[2]
    if repeats == 1 and (dtype is wide or native_half):
        return run_conformed(problem, kernel, 1)

    # A half type is widened where results are summed, or where the processor would emulate it.
    def for_keys(tensor: Tensor) -> Tensor:
        return tensor.to(wide) if repeats == 1 else tensor.to(wide).repeat_interleave(repeats, 2)

    problem = problem.map_tensors(
        rows=lambda t: t.to(wide), keys=for_keys, mask=unchanged, slopes=unchanged
    )
    first, *rest = run_conformed(problem, kernel, 1)
    if problem.cotangents:
        rest = [t if t is None else t.unflatten(2, (-1, repeats)).sum(3).to(dtype) for t in rest]
    return first if first is None else first.to(dtype), *rest
