"""When the kernels read paged keys and values where they lie. Otherwise selection gathers them."""

from __future__ import annotations

from torch import Tensor

from ..._mods.program import stage_of
from ..._problem import Problem
from .arguments import VECTOR


def declines(problem: Problem) -> str | None:
    if problem.cotangents:
        return "it reads pages only in forward and tangent passes"
    has_mask_mod = problem.options.program is not None and stage_of(problem).visible is not None
    if problem.options.dropout_p or has_mask_mod:  # each keeps a number for every packed key
        return "it reads pages only without dropout and mask_mod"
    pools = [pool for x in problem.inputs for pool in (x.k, x.v) if pool is not None]
    if not all(pool.dtype is problem.q.dtype and _has_whole_vectors(pool) for pool in pools):
        return "it would have to copy the whole pool of pages"
    return None


def _has_whole_vectors(pool: Tensor) -> bool:
    outer = [step for size, step in zip(pool.shape[:3], pool.stride(), strict=False) if size > 1]
    steps = pool.storage_offset(), pool.shape[3], *outer
    return pool.stride(3) == 1 and not any(step % VECTOR for step in steps)
