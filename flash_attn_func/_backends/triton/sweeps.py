"""Runs a sweep with the first tile configuration that the device accepts."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._mods.program import stage_of
from ..._problem import UNBOUNDED, Inputs, Problem, Results, new_results_as_wanted, present
from .. import dropout_hash
from ..protocol import Declined
from . import captured, configs, kernels, launch, target
from .configs import Config
from .inlining import inlined
from .operands import (
    FAR,
    PLAN_HEADER,
    Arguments,
    as_operand,
    contiguous,
    in_float32,
    mask_arguments,
    padded,
    tile_width,
)

_HASHED_TOKENS = 512
# Up to this cap, the coarse tanh moves a score by a tenth of what float16 rounds a weight by.
_LARGEST_COARSE_CAP = 100


class _Survey(NamedTuple):
    blocks: Tensor  # (rows, heads, query blocks, key blocks): each one's kind
    seen: Tensor  # (rows, heads, Sq + Sk): the tokens that take part


def _tile_count(side: Arguments, size: int) -> int:
    """Of own tokens in a batch row, as `locate` numbers them."""
    tokens: int = side["own_tokens"]
    if side["own_offsets"] is None:
        return -(-tokens // size)
    return tokens // size + int(side["sequences"]) + 1


class Sweeps:
    """What the sweeps of one pass share. Unless they `may_round`, they never use plain TF32."""

    def __init__(self, problem: Problem, may_round: bool = True) -> None:
        q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
        self.problem, self.device, self.dtype = problem, q.device, q.dtype
        self.batch, self.queries, self.heads, dim = q.shape
        _, self.keys, self.kv_heads, v_dim = v.shape  # in a pool, the keys of one page
        self.dim, self.v_dim = padded(dim), padded(v_dim)
        self.q, self.k, self.v = (as_operand(tensor, self.dtype) for tensor in (q, k, v))
        self.has_float_mask = mask is not None and mask.is_floating_point()
        stage = self.stage = None if problem.options.program is None else stage_of(problem)
        self._has_mask_mod = stage is not None and stage.visible is not None
        self._has_score_mod = stage is not None and bool(stage.scores)
        found = target.of(self.device)
        assert found is not None
        self.target = found
        self.precision = target.dot_precision(found.architecture, self.dtype, may_round)
        self._shared = self._score_arguments() | self._dropout_arguments()
        self._shared |= mask_arguments("mask", mask, self.batch, self.keys)
        table = contiguous(problem.layout.block_table)
        pages = 1 if table is None else table.shape[2]
        self._shared.update(block_table=table, pages=pages, page_size=self.keys)
        if stage is not None:
            self._shared |= captured.program_arguments(problem)
        self._survey = None
        if mask is not None or problem.layout.q_segments is not None or self._has_mask_mod:
            self._survey = self._run_survey()
        self._plans: dict[tuple[bool, int, int], Arguments] = {}

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def new_statistic(self) -> Tensor:
        return self.empty(self.batch, self.heads, self.queries)

    def new_results(self, gradients: frozenset[str] = frozenset()) -> Results:
        """The pass's outputs or these gradients, with padded head dims, stored as wanted."""
        inputs = Inputs(self.q.tensor, self.k.tensor, self.v.tensor)
        return new_results_as_wanted(self.problem._replace(inputs=(inputs,), needs=gradients))

    def candidates(self, sweep: str) -> tuple[Config, ...]:
        """`sweep` names a column of the configuration tables."""
        width = max(self.dim, self.v_dim)
        architecture, itemsize = self.target.architecture, self.dtype.itemsize
        return configs.candidates(sweep, architecture, itemsize, width, self._has_score_mod)

    def run(self, sweep: str, kernel: Any, arguments: Arguments, matrices: int = 0) -> None:
        """A launch covers this many (batch, own head) pairs, by default all."""
        for config in self.candidates(sweep):
            try:
                return self._run_with(config, kernel, arguments, matrices)
            except Declined as declined:
                reason = str(declined)
        raise Declined(f"no tile configuration works on {self.device}; with the smallest, {reason}")

    def run_small(self, kernel: Any, programs: int, arguments: Arguments) -> None:
        """Launch a kernel that has no configurations."""
        launch.run(kernel, programs, arguments, self.device, launch.Options())

    def _run_with(self, config: Config, kernel: Any, own: Arguments, matrices: int) -> None:
        by_key = own.get("BY_KEY", False)
        side = self._side_arguments(by_key)
        key = by_key, config.own, config.other
        if key not in self._plans:
            self._plans[key] = self._plan(config, side, by_key)
        arguments = {**self._shared, **side, **self._plans[key], **own}
        programs = (matrices or self.batch * arguments["own_heads"]) * arguments["tiles"]
        options = launch.Options(config.warps, config.stages)
        parts = [arguments]
        if config.split and own.get("dy") is not None and own["dx"] is not None:
            parts = [arguments | {"dy": None}, arguments | {"dx": None, "d_key_bias": None}]
        for part in parts:
            self._launch(kernel, programs, part, options)

    def _launch(
        self, kernel: Any, programs: int, arguments: Arguments, options: launch.Options
    ) -> None:
        """Launch a kernel that has hooks. Every kernel must round a program's values alike."""
        if self.stage is not None:
            kernel, options = inlined(kernel, self.stage), options._replace(enable_fp_fusion=False)
        launch.run(kernel, programs, arguments, self.device, options)

    def _score_arguments(self) -> Arguments:
        problem, softcap = self.problem, float(self.problem.options.softcap)
        is_coarse = self.dtype.itemsize == 2 and 0 < softcap <= _LARGEST_COARSE_CAP
        return {
            "group": self.heads // self.kv_heads,
            "scale": float(problem.scale),
            "softcap": softcap or None,
            "slopes": in_float32(problem.slopes),
            "FLOAT_MASK": self.has_float_mask,
            "COARSE_TANH": is_coarse and not self._has_score_mod,  # which may magnify the error
            "MASK_MOD": self._has_mask_mod,
            "SCORE_MOD": self._has_score_mod,
            "ANY_SIZE": self.has_float_mask or self._has_score_mod,
            "captured": None,
            "PRECISION": self.precision,
            "DIM": self.dim,
            "WIDTH": tile_width(self.dim),
            "V_DIM": self.v_dim,
            "V_WIDTH": tile_width(self.v_dim),
        }

    def _dropout_arguments(self) -> Arguments:
        dropout_p, batch, heads = self.problem.options.dropout_p, self.batch, self.heads
        if not dropout_p:
            return {"query_hashes": None, "key_hashes": None, "threshold": 0, "keep_scale": 1.0}
        hashes = {
            "query_hashes": self.empty(batch, heads, self.queries, dtype=torch.int32),
            "key_hashes": self.empty(batch, self.keys, dtype=torch.int32),
        }
        tiles = -(-max(self.queries, self.keys) // _HASHED_TOKENS)
        arguments = dict(tiles=tiles, heads=heads, queries=self.queries, keys=self.keys, **hashes)
        arguments.update(
            seeds=present(self.problem.layout.seeds).contiguous(), TOKENS=_HASHED_TOKENS
        )
        self.run_small(kernels.hash_tokens, batch * heads * tiles, arguments)
        threshold = dropout_hash.threshold(dropout_p)
        return {**hashes, "threshold": threshold, "keep_scale": 1 / (1 - dropout_p)}

    def _side_arguments(self, by_key: bool) -> Arguments:
        layout, options = self.problem.layout, self.problem.options
        queries = self.queries, layout.cu_seqlens_q, layout.q_segments, options.window_left
        keys = self.keys, layout.cu_seqlens_k, layout.kv_segments, options.window_right
        own_tokens, own_offsets, own_segments, before = keys if by_key else queries
        other_tokens, other_offsets, other_segments, after = queries if by_key else keys
        offset = options.q_offset if layout.q_offsets is None else 0
        return {
            "own_heads": self.kv_heads if by_key else self.heads,
            "sequences": 1 if own_offsets is None else own_offsets.shape[1] - 1,
            "own_tokens": own_tokens,
            "other_tokens": other_tokens,
            "own_offsets": contiguous(own_offsets),
            "other_offsets": contiguous(other_offsets),
            "q_offsets": contiguous(layout.q_offsets),
            "q_offset": max(-FAR, min(offset or 0, FAR)),
            "ends_aligned": int(offset is None),
            "before": 2 * FAR if before == UNBOUNDED else min(before, 2 * FAR),
            "after": 2 * FAR if after == UNBOUNDED else min(after, 2 * FAR),
            "own_segments": contiguous(own_segments),
            "other_segments": contiguous(other_segments),
        }

    def _run_survey(self) -> _Survey:
        """Batch rows and heads that see the same keys share one."""
        layout, mask = self.problem.layout, self._shared["mask"]
        mask_rows, heads = (1, 1) if mask is None else mask.shape[:2]
        varies_by = captured.mask_varies_by(self.problem, self.stage) if self.stage else set()
        by_row = layout.q_segments, layout.q_offsets, layout.cu_seqlens_q
        rows_differ = "batch" in varies_by or any(tensor is not None for tensor in by_row)
        rows = self.batch if rows_differ else mask_rows
        heads = self.heads if "head" in varies_by else heads
        side = self._side_arguments(by_key=False)
        block = configs.survey_block(self.target.architecture)
        query_blocks, key_blocks = _tile_count(side, block), -(-self.keys // block)
        survey = _Survey(
            self.zeros(rows, heads, query_blocks, key_blocks, dtype=torch.int8),
            self.zeros(rows, heads, self.queries + self.keys, dtype=torch.int32),
        )
        arguments = self._shared | side | survey._asdict()
        arguments.update(plan_heads=heads, mask_sharing=rows // mask_rows, BLOCK=block)
        arguments.update(query_blocks=query_blocks)
        self._launch(kernels.survey, rows * heads * query_blocks, arguments, launch.Options())
        return survey

    def _plan(self, config: Config, side: Arguments, by_key: bool) -> Arguments:
        """The own tiles and, after a survey, the live tiles of the other side for each."""
        tiles = _tile_count(side, config.own)
        tiling = {"tiles": tiles, "OWN": config.own, "OTHER": config.other}
        if self._survey is None:
            return {**tiling, "plan": None, "seen": None, "plan_sharing": 1, "plan_heads": 1}
        blocks, seen = self._survey
        rows, heads, query_blocks, key_blocks = blocks.shape
        entry = PLAN_HEADER + -(-side["other_tokens"] // config.other)
        plan = self.empty(rows * heads * tiles, entry, dtype=torch.int32)
        arguments = dict(side, blocks=blocks, query_blocks=query_blocks, key_blocks=key_blocks)
        arguments.update(plan=plan, plan_heads=heads, by_key=int(by_key))
        arguments.update(tiles=tiles, own_size=config.own, other_size=config.other)
        arguments.update(BLOCK=configs.survey_block(self.target.architecture))
        self.run_small(kernels.plan_tiles, rows * heads * tiles, arguments)
        return dict(tiling, plan=plan, seen=seen, plan_sharing=self.batch // rows, plan_heads=heads)
