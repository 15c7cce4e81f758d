"""Launches a sweep with the first tile configuration that the device accepts."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..._problem import UNBOUNDED, Problem, compact, present
from .. import dropout_hash
from ..protocol import Declined
from . import configs, kernels, target
from .configs import Config
from .operands import (
    FAR,
    PLAN_HEADER,
    VECTOR,
    Arguments,
    contiguous,
    copy_in_vectors,
    is_in_vectors,
    strides,
    tile_width,
)

_MOST_PROGRAMS = 2**31 - 1
# Triton does not remember a failed compilation, and each one takes seconds.
_failed: dict[Hashable, str] = {}


def launch(kernel: Any, programs: int, arguments: Arguments, warps: int, stages: int) -> None:
    """Raises Declined if the kernel cannot be built for this device or does not fit it."""
    if programs > _MOST_PROGRAMS:
        raise Declined(f"it would need {programs} programs in one launch")
    if _failed and (reason := _failed.get(_variant(kernel, arguments, warps, stages))):
        raise Declined(reason)
    fuse = _may_fuse(kernel, arguments)
    try:
        kernel[(programs,)](**arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=fuse)
    except Exception as error:  # no resources, C compiler, libcuda or cache folder: each its own
        if "[CUDA]" in str(error):  # the driver's, such as a full memory, which may pass
            raise
        reason = f"its {kernel.__name__} kernel failed with {type(error).__name__}: {error}"
        _failed[_variant(kernel, arguments, warps, stages)] = reason
        raise Declined(reason) from error


def _may_fuse(kernel: Any, arguments: Arguments) -> bool:
    """Whether a product may go unrounded into a sum. Not where a row's peak is subtracted from its
    scores: the peak was rounded, and for huge scores exp of the difference would overflow."""
    return kernel is not kernels.forward and not arguments.get("FLOAT_MASK")


def _variant(kernel: Any, arguments: Arguments, *options: int) -> Hashable:
    """What decides which binary a launch uses."""

    def kind(name: str, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return value.dtype, value.device
        return value if name.isupper() else value is None

    return kernel.__name__, options, *(kind(*item) for item in arguments.items())


def head_dims(dim: int, v_dim: int) -> Arguments:
    return {"DIM": dim, "WIDTH": tile_width(dim), "V_DIM": v_dim, "V_WIDTH": tile_width(v_dim)}


class Sweeps:
    """Runs the kernels that sweep over the scores of one problem, whose operands are in vectors."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._mask = _mask_arguments(problem)
        self._scores = _score_arguments(problem)
        self._plans: dict[tuple[bool, int, int], Arguments] = {}

    def run(self, sweep: str, kernel: Any, arguments: Arguments) -> None:
        """`sweep` names the kernel's row in the configuration tables."""
        q = self.problem.q
        width = max(self._scores["WIDTH"], self._scores["V_WIDTH"])
        capability = target.capability(q.device)
        assert capability is not None
        for config in configs.candidates(sweep, capability, q.dtype.itemsize, width):
            try:
                return self._run_with(config, kernel, arguments)
            except Declined as declined:
                reason = str(declined)
        raise Declined(f"no tile configuration works on {q.device}; with the smallest, {reason}")

    def _run_with(self, config: Config, kernel: Any, arguments: Arguments) -> None:
        by_key = arguments.get("BY_KEY", False)
        geometry = _geometry_arguments(self.problem, config, by_key) | self._mask
        key = by_key, config.own, config.other
        if key not in self._plans:
            self._plans[key] = self._survey(geometry, by_key)
        arguments = arguments | geometry | self._plans[key] | self._scores
        programs = len(self.problem.q) * geometry["own_heads"] * geometry["tiles"]
        parts = [arguments]
        if config.split and arguments.get("dy") is not None and arguments["dx"] is not None:
            parts = [arguments | {"dy": None}, arguments | {"dx": None}]
        for part in parts:
            launch(kernel, programs, part, config.warps, config.stages)

    def _survey(self, geometry: Arguments, by_key: bool) -> Arguments:
        """The plan of live tiles. Batch rows and heads that see the same keys share theirs."""
        layout, mask, q = self.problem.layout, geometry["mask"], self.problem.q
        if mask is None and layout.q_segments is None:
            return {"plan": None, "seen": None, "plan_sharing": 1, "plan_heads": 1}
        mask_rows, heads = (1, 1) if mask is None else mask.shape[:2]
        rows = mask_rows if layout.q_segments is None and layout.q_offsets is None else len(q)
        tokens, programs = geometry["other_tokens"], rows * heads * geometry["tiles"]
        entry = PLAN_HEADER + -(-tokens // geometry["OTHER"])
        flags = tokens + geometry["own_tokens"]
        plan = {
            "plan": torch.empty((programs, entry), dtype=torch.int32, device=q.device),
            "seen": torch.zeros((rows, heads, flags), dtype=torch.int32, device=q.device),
            "plan_sharing": len(q) // rows,
            "plan_heads": heads,
        }
        own_grid = {"own_heads": heads, "plan_sharing": 1, "mask_sharing": rows // mask_rows}
        launch(kernels.survey, programs, geometry | plan | own_grid | {"BY_KEY": by_key}, 4, 1)
        return plan


def _geometry_arguments(problem: Problem, config: Config, by_key: bool) -> Arguments:
    layout, options = problem.layout, problem.options
    left, right = (
        2 * FAR if side == UNBOUNDED else min(side, 2 * FAR)
        for side in (options.window_left, options.window_right)
    )
    queries = problem.q, layout.cu_seqlens_q, layout.q_segments, left
    keys = problem.k, layout.cu_seqlens_k, layout.kv_segments, right
    own, own_offsets, own_segments, before = keys if by_key else queries
    other, other_offsets, other_segments, after = queries if by_key else keys
    if own_offsets is None:
        sequences, tiles = 1, -(-own.shape[1] // config.own)
    else:  # as `locate` numbers them
        sequences = own_offsets.shape[1] - 1
        tiles = own.shape[1] // config.own + sequences + 1
    offset = options.q_offset if layout.q_offsets is None else 0
    return {
        "tiles": tiles,
        "own_heads": own.shape[2],
        "sequences": sequences,
        "own_tokens": own.shape[1],
        "other_tokens": other.shape[1],
        "own_offsets": contiguous(own_offsets),
        "other_offsets": contiguous(other_offsets),
        "q_offsets": contiguous(layout.q_offsets),
        "q_offset": max(-FAR, min(offset or 0, FAR)),
        "ends_aligned": int(offset is None),
        "before": before,
        "after": after,
        "own_segments": contiguous(own_segments),
        "other_segments": contiguous(other_segments),
        "OWN": config.own,
        "OTHER": config.other,
    }


def _mask_arguments(problem: Problem) -> Arguments:
    mask, has_keys, steps = problem.mask, False, [0, 0, 0]
    if mask is not None:
        mask = compact(mask)
        has_keys = mask.shape[3] == problem.k.shape[1]
        mask = mask.view(torch.uint8) if mask.dtype is torch.bool else mask
        mask = mask if is_in_vectors(mask) else copy_in_vectors(mask)
        steps = [stride // VECTOR for stride in strides(mask)]
    return {
        "mask": mask,
        "mask_sharing": 1 if mask is None else len(problem.q) // len(mask),
        **dict(zip(("mask_batch", "mask_head", "mask_row"), steps, strict=True)),
        "MASK_HAS_KEYS": has_keys,
        "FLOAT_MASK": mask is not None and mask.is_floating_point(),
    }


def _score_arguments(problem: Problem) -> Arguments:
    q, dropout_p = problem.q, problem.options.dropout_p
    return {
        "group": q.shape[2] // problem.k.shape[2],
        "scale": float(problem.scale),
        "softcap": float(problem.options.softcap) or None,
        "slopes": contiguous(problem.slopes),
        "seeds": present(problem.layout.seeds).contiguous() if dropout_p else None,
        "threshold": dropout_hash.threshold(dropout_p),
        "keep_scale": 1 / (1 - dropout_p),
        "PRECISION": target.fp32_precision() if q.dtype is torch.float32 else "tf32",
        **head_dims(q.shape[3], problem.v.shape[3]),
    }
