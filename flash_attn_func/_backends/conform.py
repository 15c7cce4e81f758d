"""Rewrites a first-order problem into what stock FlashAttention kernels accept."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._problem import Outputs, Problem, Results, Saved, present, round_up
from .._torch_internals import has_values


def conformed_head_dim(problem: Problem, multiple: int) -> int:
    """The one head dim that `run_conformed` gives q, k and v."""
    columns = _lse_columns(problem) if problem.cotangents else 0
    return round_up(max(problem.q.shape[-1], problem.v.shape[-1] + columns), multiple)


def run_conformed(problem: Problem, kernel: Callable[[Problem], Results], multiple: int) -> Results:
    """Run `kernel` with one head dim that `multiple` divides, a positive scale and no dlse."""
    scale = problem.scale
    q, k, v = problem.q, problem.k, problem.v
    dim, v_dim, width = q.shape[-1], v.shape[-1], conformed_head_dim(problem, multiple)
    has_dlse = bool(problem.cotangents) and problem.cotangents[0].lse is not None
    if scale > 0 and dim == v_dim == width and not has_dlse:
        return kernel(problem)

    # Kernels scale after masking with -inf. Moving the sign into q is exact.
    sign = 1.0 if scale > 0 else -1.0 if scale < 0 else 0.0
    q = q if sign == 1.0 else q * sign
    problem = problem.with_inputs(q=_widened(q, width), k=_widened(k, width), v=_widened(v, width))
    problem = problem.with_options(scale=abs(scale) or 1.0)
    if not problem.cotangents:
        results = kernel(problem)
        return results | {"out": results["out"][..., :v_dim]}

    wide = kernel(_with_wide_cotangent(problem, v_dim, width))
    gradients = {name: t[..., : v_dim if name == "v" else dim] for name, t in wide.items()}
    if "q" in gradients and sign != 1.0:
        gradients["q"] = gradients["q"] * sign
    return gradients


def needed_gradients(problem: Problem, dq_dk_dv: Sequence[Tensor]) -> Results:
    """A stock kernel's three gradients by name, less those that nobody asked for."""
    pairs = zip(("q", "k", "v"), dq_dk_dv, strict=True)
    return {name: gradient for name, gradient in pairs if name in problem.needs}


def shares_offsets(problem: Problem) -> bool:
    """True only if each sequence is sure to have as many keys as queries."""
    cu_q, cu_k = present(problem.layout.cu_seqlens_q), present(problem.layout.cu_seqlens_k)
    return cu_q is cu_k or (
        has_values(cu_q) and cu_q.data_ptr() == cu_k.data_ptr() and cu_q.stride() == cu_k.stride()
    )


def _lse_columns(problem: Problem) -> int:
    """A half type carries the lse cotangent as a high and a low part."""
    if problem.cotangents[0].lse is None:
        return 0
    return 2 if problem.q.dtype.itemsize == 2 else 1


def _widened(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[-1] == width else F.pad(tensor, (0, width - tensor.shape[-1]))


def _with_wide_cotangent(problem: Problem, v_dim: int, width: int) -> Problem:
    """Kernels use `out` only in rowsum(dout * out), from which the lse cotangent is subtracted.
    So spare columns carry it: -dlse in out, 1 in dout, and 0 in v, which leaves dout v' alone."""
    (dout, dlse), saved = problem.cotangents[0], problem.saved
    out, dout = _widened(present(saved.out), width), _widened(present(dout), width)
    if dlse is not None:
        rest = -dlse.masked_fill(present(saved.lse) == -torch.inf, 0.0).mT
        for column in range(v_dim, v_dim + _lse_columns(problem)):
            out[..., column] = rest
            dout[..., column] = 1.0
            rest = rest - out[..., column]
    return problem._replace(
        saved=Saved(out, saved.lse, rng_state=saved.rng_state), cotangents=(Outputs(dout),)
    )
