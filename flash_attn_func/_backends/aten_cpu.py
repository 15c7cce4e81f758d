"""torch's fused CPU kernel, for full and top-left causal attention over whole sequences.

It lists more features than the kernel has, since a forced call may use them. The tiled engine runs
those calls, and any whose values the kernel would get wrong.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from .._problem import Problem, Results, accumulation_dtype, compact, features, present
from .._torch_internals.cpu_attention import (
    CPU_FLASH_HAS_GQA,
    cpu_flash_backward,
    cpu_flash_forward,
    cpu_multiplies_natively,
)
from .._torch_internals.lookup import require
from . import tiled
from .conform import needed_gradients, run_conformed
from .lse_limits import LARGEST_LSE
from .pairs import band
from .pieces import run_in_pieces
from .protocol import Backend

require(cpu_flash_forward, cpu_flash_backward)


def _unavailable(problem: Problem) -> str | None:
    return None if problem.q.is_cpu else f"it runs on cpu, not {problem.q.device.type}"


def _declines(problem: Problem) -> str | None:
    """Only values show whether the kernel suits each sequence of packed or segmented input."""
    if problem.options.backend == "aten_cpu":
        return None
    if problem.packed or problem.layout.q_segments is not None:
        is_suited = problem.mask is problem.slopes is None
    else:
        is_suited = _is_causal(problem) is not None
    return None if is_suited else "it computes only full or top-left causal attention, with no bias"


def _is_causal(problem: Problem) -> bool | None:
    """The kernel's `is_causal` for a dense problem, or None if that cannot express it."""
    layout = problem.layout
    if not (problem.mask is problem.slopes is layout.q_segments is layout.q_offsets is None):
        return None
    length_q, length_k = problem.q.shape[1], problem.k.shape[1]
    first, last = band(problem, problem.offset, problem.offset)
    if first + length_q > 1:
        return None
    if last >= length_k - 1:
        return False
    # With more keys than queries the kernel would read keys that no row sees.
    return True if last == 0 and length_k <= length_q else None


def _run_dense(problem: Problem) -> Results:
    is_causal = _is_causal(problem)
    if is_causal is None or (problem.cotangents and _lse_is_too_coarse(problem)):
        return tiled.run_tiled(problem)
    results = _run_widened(problem, is_causal)
    if not problem.cotangents and _may_have_lost_nan(problem, results["lse"]):
        return tiled.run_tiled(problem)
    return results


def _run_widened(problem: Problem, is_causal: bool) -> Results:
    """A half type is widened where results are summed, or where the processor would emulate it."""
    dtype, wide = problem.q.dtype, accumulation_dtype(problem.q.dtype)
    kernel = partial(_call_kernel, is_causal=is_causal)
    repeats = 1 if CPU_FLASH_HAS_GQA else problem.q.shape[2] // problem.k.shape[2]
    if repeats == 1 and (dtype is wide or cpu_multiplies_natively(dtype)):
        return run_conformed(problem, kernel, 1)

    def for_keys(tensor: Tensor) -> Tensor:
        return tensor.to(wide) if repeats == 1 else tensor.to(wide).repeat_interleave(repeats, 2)

    problem = problem.map_tensors(rows=lambda t: t.to(wide), keys=for_keys)
    results = run_conformed(problem, kernel, 1)
    if not problem.cotangents:
        return results | {"out": results["out"].to(dtype)}
    for name in problem.needs - {"q"}:
        results[name] = results[name].unflatten(2, (-1, repeats)).sum(3)
    return {name: gradient.to(dtype) for name, gradient in results.items()}


def _call_kernel(problem: Problem, is_causal: bool) -> Results:
    q, k, v = [_with_dense_rows(t).transpose(1, 2) for t in (problem.q, problem.k, problem.v)]
    scale = problem.options.scale
    if not problem.cotangents:
        out, lse = cpu_flash_forward(q, k, v, 0.0, is_causal, scale=scale)
        return {"out": out.transpose(1, 2), "lse": lse}
    dout = present(problem.cotangents[0].out).transpose(1, 2)
    out, lse = _with_dense_rows(present(problem.saved.out)).transpose(1, 2), problem.saved.lse
    gradients = cpu_flash_backward(dout, q, k, v, out, lse, 0.0, is_causal, scale=scale)
    return needed_gradients(problem, [gradient.transpose(1, 2) for gradient in gradients])


def _with_dense_rows(tensor: Tensor) -> Tensor:
    """The kernel writes dense rows into `empty_like(q)`, whose last stride need not be 1 when q
    overlaps itself. It also misreads a last stride other than 1."""
    if tensor.is_contiguous():
        return tensor
    batch, token, head, last = tensor.stride()
    dim = tensor.shape[3]
    if last == 1 and token >= dim and not (0 < batch < dim or 0 < head < dim):
        return tensor
    return tensor.contiguous()


def _lse_is_too_coarse(problem: Problem) -> bool:
    """Whether the backward kernel would rebuild wrong weights. True for NaN too."""
    return not _largest(present(problem.saved.lse)) <= LARGEST_LSE[problem.q.dtype]


def _may_have_lost_nan(problem: Problem, lse: Tensor) -> bool:
    """Whether the forward kernel may have given numbers for a row that should be NaN.

    Its scalar maximum skips NaN, so it takes such a row for one without a key and reports an lse
    of 0. Its vector exp turns the NaN of inf - inf into a number, which leaves an lse of inf.
    """
    least, most = lse.abs().aminmax()
    if not most.item() < torch.inf:
        return True
    if least.item() > 0:
        return False
    # 0 is also the true lse of, say, a zero query with one key.
    largest_product = _largest(compact(problem.q)) * _largest(compact(problem.k))
    largest_score = largest_product * problem.q.shape[-1] * max(1.0, abs(problem.scale))
    return not largest_score < torch.finfo(lse.dtype).max


def _largest(tensor: Tensor) -> float:
    return tensor.abs().amax().item()


BACKEND = Backend(
    passes=("forward", "backward"),
    features=features.WINDOWS
    | features.PACKING
    | features.SEGMENTS
    | {"q_offsets", "mask", "slopes", "deterministic"},
    run=partial(run_in_pieces, run_dense=_run_dense),
    unavailable=_unavailable,
    declines=_declines,
)
