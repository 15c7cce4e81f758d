"""Runs a sweep with the first tile configuration that the device accepts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._mods.program import stage_of
from ..._problem import (
    UNBOUNDED,
    Inputs,
    Problem,
    Results,
    new_results_as_wanted,
    present,
    term_name,
)
from .. import dropout_hash
from ..protocol import Declined
from . import captured, configs, hooks, kernels, launch, target
from .arguments import (
    FAR,
    PLAN_HEADER,
    Arguments,
    BiasGradients,
    Dropout,
    Pages,
    Pairs,
    Plan,
    Program,
    Scoring,
    Survey,
    Tiling,
    Tokens,
)
from .configs import Config
from .operands import ABSENT, as_mask, as_operand, contiguous, dim_of, in_float32
from .variants import Options

_NO_DROPOUT, _NO_PAGES, _NO_PLAN, _NO_PROGRAM = Dropout(), Pages(), Plan(), Program()
_SMALL = Options()
_HASHED_TOKENS = 512
# Up to this cap, the coarse tanh moves a score by a tenth of what float16 rounds a weight by.
_LARGEST_COARSE_CAP = 100


def _tile_count(tokens: Tokens, size: int) -> int:
    """Of own tokens in a batch row, as `locate` numbers them."""
    if tokens.own_offsets is None:
        return int(-(-tokens.own // size))
    return int(tokens.own // size + tokens.sequences + 1)


def _reach(window: int) -> int:
    return 2 * FAR if window == UNBOUNDED else min(window, 2 * FAR)


def _in_halves(arguments: Arguments) -> tuple[Arguments, ...]:
    """A launch for dk and one for dv, if both are wanted."""
    if any(arguments.get(name, ABSENT).tensor is None for name in ("dx", "dy")):
        return (arguments,)
    only_dv = {"dx": ABSENT, "dx_0": ABSENT, "d_bias": BiasGradients()}
    return arguments | {"dy": ABSENT, "dy_0": ABSENT}, arguments | only_dv


class Sweeps:
    """What the sweeps of one pass share. Unless they `may_round`, they never use plain TF32."""

    def __init__(self, problem: Problem, may_round: bool = True) -> None:
        q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
        self.problem, self.device, self.dtype, self._like = problem, q.device, q.dtype, q
        self.batch, self.queries, self.heads, dim = q.shape
        _, self.keys, self.kv_heads, v_dim = v.shape  # in a pool, the keys of one page
        self.dim, self.v_dim = dim_of(dim), dim_of(v_dim)
        self.q, self.k = as_operand(q, self.dtype), as_operand(k, self.dtype)
        self.v = as_operand(v, self.dtype)
        self._mask = as_mask(mask, self.batch, self.keys)
        self._has_float_mask = mask is not None and mask.is_floating_point()
        stage = self.stage = None if problem.options.program is None else stage_of(problem)
        self._has_score_mod = stage is not None and bool(stage.scores)
        self._may_fuse = stage is None  # every kernel must round a program's values alike
        self.captured_gradients: Results = {}  # to which the hooks of a pullback add
        found = target.of(self.device)
        assert found is not None
        self.target = found
        self.precision = target.dot_precision(found.architecture, self.dtype, may_round)
        table = contiguous(problem.layout.block_table)
        self._shared: Arguments = {
            "scoring": self._scoring(),
            "dropout": self._dropout(),
            "pages": _NO_PAGES if table is None else Pages(table, table.shape[2], self.keys),
            "group": self.heads // self.kv_heads,
            "dim": self.dim,
            "v_dim": self.v_dim,
        }
        self._survey = None
        has_mask_mod = stage is not None and stage.visible is not None
        if mask is not None or problem.layout.q_segments is not None or has_mask_mod:
            self._survey = self._run_survey()
        self._plans: dict[tuple[bool, int, int], Plan] = {}

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._like.new_empty(shape, dtype=dtype)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._like.new_zeros(shape, dtype=dtype)

    def new_statistic(self) -> Tensor:
        return self.empty(self.batch, self.heads, self.queries)

    def new_results(self, gradients: frozenset[str] = frozenset()) -> Results:
        """The pass's outputs or these gradients, with padded head dims, stored as wanted."""
        inputs = Inputs(self.q.tensor, self.k.tensor, self.v.tensor)
        one_term = self.problem._replace(inputs=(inputs,), needs=gradients, earlier_terms=())
        results = new_results_as_wanted(one_term)
        for term in self.problem.earlier_terms:
            results |= {term_name(n, term): x for n, x in new_results_as_wanted(one_term).items()}
        return results

    def candidates(self, sweep: str) -> tuple[Config, ...]:
        """`sweep` names a column of the configuration tables."""
        width = max(self.dim.SIZE, self.v_dim.SIZE)
        architecture, itemsize = self.target.architecture, self.dtype.itemsize
        return configs.candidates(sweep, architecture, itemsize, width, self._has_score_mod)

    def run(
        self, sweep: str, kernel: Any, arguments: Arguments, own_heads: int = 0, matrices: int = 0
    ) -> None:
        """By default there are programs for each query head, and a launch covers every matrix of
        (batch, own head)."""
        pairs, own_heads = self._pairs(by_key=sweep.endswith("dk dv")), own_heads or self.heads
        arguments = {**self._shared, **arguments, "pairs": pairs, "program": self._program(kernel)}
        for config in self.candidates(sweep):
            try:
                return self._run_with(config, kernel, arguments, own_heads, matrices)
            except Declined as declined:
                reason = str(declined)
        raise Declined(f"no tile configuration works on {self.device}; with the smallest, {reason}")

    def run_small(self, kernel: Any, programs: int, arguments: Arguments) -> None:
        """Launch a kernel that has no configurations."""
        launch.run(kernel, programs, arguments, self.device, _SMALL)

    def _run_with(
        self, config: Config, kernel: Any, arguments: Arguments, own_heads: int, matrices: int
    ) -> None:
        pairs = arguments["pairs"]
        tiles = _tile_count(pairs.tokens, config.own)
        plan = self._plan(config, pairs, tiles)
        arguments["tiling"] = Tiling(tiles, own_heads, plan, config.own, config.other)
        programs = (matrices or self.batch * own_heads) * tiles
        options = Options(config.warps, config.stages, self._may_fuse)
        for part in _in_halves(arguments) if config.split else (arguments,):
            launch.run(kernel, programs, part, self.device, options)

    def _program(self, kernel: Any) -> Program:
        if self.stage is None:
            return _NO_PROGRAM
        program, sources = hooks.written(self.stage, kernel.__name__)
        found = captured.read(sources, self.problem, self.captured_gradients)
        return program._replace(captured=found)

    def _scoring(self) -> Scoring:
        problem, softcap = self.problem, float(self.problem.options.softcap)
        is_coarse = self.dtype.itemsize == 2 and 0 < softcap <= _LARGEST_COARSE_CAP
        return Scoring(
            scale=float(problem.scale),
            softcap=softcap,
            slopes=in_float32(problem.slopes),
            heads=self.heads,
            CAPPED=softcap != 0,
            COARSE_TANH=is_coarse and not self._has_score_mod,  # which may magnify the error
            ANY_SIZE=self._has_float_mask or self._has_score_mod,
            PRECISION=self.precision,
        )

    def _dropout(self) -> Dropout:
        dropout_p, batch, heads = self.problem.options.dropout_p, self.batch, self.heads
        if not dropout_p:
            return _NO_DROPOUT
        dropout = Dropout(
            query_hashes=self.empty(batch, heads, self.queries, dtype=torch.int32),
            key_hashes=self.empty(batch, self.keys, dtype=torch.int32),
            threshold=dropout_hash.threshold(dropout_p),
            keep_scale=1 / (1 - dropout_p),
        )
        tiles = -(-max(self.queries, self.keys) // _HASHED_TOKENS)
        arguments: Arguments = {"seeds": present(self.problem.layout.seeds).contiguous()}
        arguments.update(dropout=dropout, tiles=tiles, heads=heads, TOKENS=_HASHED_TOKENS)
        arguments.update(queries=self.queries, keys=self.keys)
        self.run_small(kernels.hash_tokens, batch * heads * tiles, arguments)
        return dropout

    def _pairs(self, by_key: bool) -> Pairs:
        layout, options = self.problem.layout, self.problem.options
        queries = self.queries, layout.cu_seqlens_q, layout.q_segments, options.window_left
        keys = self.keys, layout.cu_seqlens_k, layout.kv_segments, options.window_right
        own, own_offsets, own_segments, before = keys if by_key else queries
        other, other_offsets, other_segments, after = queries if by_key else keys
        sequences = 1 if own_offsets is None else own_offsets.shape[1] - 1
        offset = options.q_offset if layout.q_offsets is None else 0
        return Pairs(
            Tokens(own, other, sequences, contiguous(own_offsets), contiguous(other_offsets)),
            q_offsets=contiguous(layout.q_offsets),
            q_offset=max(-FAR, min(offset, FAR)) if offset else 0,
            ends_aligned=int(offset is None),
            before=_reach(before),
            after=_reach(after),
            own_segments=contiguous(own_segments),
            other_segments=contiguous(other_segments),
            mask=self._mask,
            FLOAT_MASK=self._has_float_mask,
            BY_KEY=by_key,
        )

    def _run_survey(self) -> Survey:
        """Batch rows and heads that see the same keys share one."""
        layout, mask = self.problem.layout, self._mask
        mask_rows, heads = (1, 1) if mask.tensor is None else mask.tensor.shape[:2]
        varies_by = captured.mask_varies_by(self.problem, self.stage) if self.stage else set()
        by_row = layout.q_segments, layout.q_offsets, layout.cu_seqlens_q
        rows_differ = "batch" in varies_by or any(tensor is not None for tensor in by_row)
        rows = self.batch if rows_differ else mask_rows
        heads = self.heads if "head" in varies_by else heads
        pairs = self._pairs(by_key=False)._replace(mask=mask._replace(sharing=rows // mask_rows))
        block = configs.survey_block(self.target.architecture)
        query_blocks, key_blocks = _tile_count(pairs.tokens, block), -(-self.keys // block)
        blocks = self.empty(rows, heads, query_blocks, key_blocks, dtype=torch.int8)
        seen = self.zeros(rows, heads, self.queries + self.keys, dtype=torch.int32)
        found = Survey(blocks, seen, heads, query_blocks, key_blocks, block)
        arguments = {"found": found, "pairs": pairs, "program": self._program(kernels.survey)}
        options = Options(enable_fp_fusion=self._may_fuse)
        launch.run(kernels.survey, rows * heads * query_blocks, arguments, self.device, options)
        return found

    def _plan(self, config: Config, pairs: Pairs, tiles: int) -> Plan:
        """After a survey, the live tiles of the other side for each own tile."""
        found, key = self._survey, (pairs.BY_KEY, config.own, config.other)
        if found is None:
            return _NO_PLAN
        if key not in self._plans:
            rows = found.blocks.shape[0]
            width = PLAN_HEADER + -(-pairs.tokens.other // config.other)
            entries = self.empty(rows * found.heads * tiles, width, dtype=torch.int32)
            arguments = {"found": found, "plan": entries, "tokens": pairs.tokens, "tiles": tiles}
            arguments.update(own_size=config.own, other_size=config.other, by_key=int(pairs.BY_KEY))
            self.run_small(kernels.plan_tiles, rows * found.heads * tiles, arguments)
            self._plans[key] = Plan(entries, found.seen, self.batch // rows, found.heads)
        return self._plans[key]
