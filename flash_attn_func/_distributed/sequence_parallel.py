"""One call over a sequence that is spread across ranks: by a head exchange, a ring, or both."""

from __future__ import annotations

import zlib
from functools import partial
from typing import Any

from torch import Tensor

from .._interface.arguments import Request, dense_request
from .._interface.attend import attend
from .._interface.dropout import seeds_from
from .._interface.scalars import describe
from .._mods.callables import Recording, recording_of, with_program
from .._problem import UNBOUNDED, Problem
from .._ranks.agreement import summary
from .._ranks.deal import Deal
from .._ranks.schedule import Ring
from .._torch_internals import forward_mode_active
from .._torch_internals.tracers import is_jit_tracing
from .grid import LAYOUTS, Grid, check_choice
from .head_exchange import HeadExchange
from .head_split import shard_seeds

_STRATEGIES = ("auto", "heads", "ring")
_TOKENS = 1


def attend_on_grid(
    grid: Grid,
    tensors: tuple[Tensor, Tensor, Tensor],
    attn_mask: object,
    mods: tuple[object, object],
    strategy: str,
    layout: str,
    options: dict[str, Any],
) -> Any:
    with grid.sharing_errors(tensors[0]):
        check_choice("strategy", strategy, _STRATEGIES)
        check_choice("layout", layout, LAYOUTS)
        if is_jit_tracing():
            raise NotImplementedError("torch.jit.trace cannot hold a call across ranks")
        request = dense_request(*tensors, **options)
        ring, team = _groups_for(strategy, grid, request.problem)
        exchange = None if team is None else HeadExchange(team, request.problem.q)
        if any(mod is not None for mod in mods):
            request = _with_mods(request, recording_of(*mods, tensors[0]), ring, exchange)
        facts = {"strategy": strategy, "layout": layout, **_facts(grid, request, attn_mask)}
    q, k = request.problem.q, request.problem.k
    lengths = grid.lengths(facts, q, (q.shape[_TOKENS], k.shape[_TOKENS]))
    queries = grid.deal("q", [own for own, _ in lengths], layout)
    keys = grid.deal("k", [own for _, own in lengths], layout)
    if attn_mask is not None:
        request = _with_mask(request, attn_mask, queries.total, keys.total)
    if grid.size == 1:
        return attend(request)
    if not _depends_on_order(request.problem):  # then a slice needs no cut
        queries, keys = map(Deal.contiguous, zip(*lengths, strict=True))

    size = 1 if exchange is None else exchange.ranks
    own_queries, own_keys = (deal.within_team(grid.rank // size, size) for deal in (queries, keys))
    if exchange is not None:
        request = exchange.scatter(request, own_queries, own_keys)
    if ring is not None:
        fields = Ring(grid.checks_ranks, queries.between_teams(size), keys.between_teams(size))
        problem = request.problem.with_options(ring=ring, ring_fields=fields.fields())
        request = request._replace(problem=problem)
    with seeds_from(partial(shard_seeds, grid.rank, grid.size)):
        result = attend(request)
    return result if exchange is None else exchange.collect(result, own_queries, request.return_lse)


def _groups_for(strategy: str, grid: Grid, problem: Problem) -> tuple[str | None, str | None]:
    """The group that forms a ring, and the one that exchanges heads."""
    names = [x.group_name if x.size() > 1 else None for x in grid.groups]
    if len(names) == 2:
        if strategy != "auto":
            raise ValueError(
                "a 2-D mesh has a ring along its first axis and a head exchange along its second, "
                f"so strategy must be 'auto', got {strategy!r}"
            )
        ring, team = names
    else:
        suits_heads = problem.q.shape[2] % grid.size == 0 or problem.return_dmask
        uses_heads = strategy == "heads" or (strategy == "auto" and suits_heads)
        ring, team = (None, names[0]) if uses_heads else (names[0], None)
    if ring is not None and problem.return_dmask:
        raise ValueError(
            "return_attn_probs=True with dropout gives a matrix over all keys, which a ring never "
            "holds; use strategy='heads' on a 1-D group"
        )
    return ring, team


def _with_mods(
    request: Request, recording: Recording, ring: str | None, exchange: HeadExchange | None
) -> Request:
    """The functions see the caller's heads, and positions in the whole sequence."""
    if exchange is not None:
        recording = recording.with_positions("head", exchange.own_heads())
    if ring is not None:
        recording = recording.with_movable_positions()
    return request._replace(problem=with_program(request.problem, recording))


def _with_mask(request: Request, mask: object, queries: int, keys: int) -> Request:
    def as_if_whole(x: Tensor, length: int) -> Tensor:
        return x.new_empty(()).expand(x.shape[0], length, *x.shape[2:])

    problem = request.problem
    whole = map(as_if_whole, (problem.q, problem.k, problem.v), (queries, keys, keys))
    checked = dense_request(*whole, attn_mask=mask).problem.mask
    return request._replace(problem=problem.with_inputs(mask=checked))


def _depends_on_order(problem: Problem) -> bool:
    options = problem.options
    is_banded = options.window_left != UNBOUNDED or options.window_right != UNBOUNDED
    has_bias = not (problem.mask is problem.slopes is options.program is None)
    return is_banded or has_bias or problem.return_dmask


def _facts(grid: Grid, request: Request, mask: object) -> dict[str, object]:
    """Whatever decides which exchanges a call makes, or which function it computes."""
    if not grid.checks_ranks:
        return {}
    problem = request.problem
    options, layout = problem.options, problem.layout
    program = options.program, options.program_floats, options.program_integers
    captured = problem.inputs[0].captured or {}
    sliced = {"q": problem.q, "k": problem.k, "v": problem.v}
    sliced |= {"q_segment_ids": layout.q_segments, "kv_segment_ids": layout.kv_segments}  # type: ignore[dict-item]
    return {
        **{name: None if x is None else summary(x, _TOKENS) for name, x in sliced.items()},
        "dropout_p": options.dropout_p,
        "softmax_scale": options.scale,
        "causal and window_size, as (left, right)": (options.window_left, options.window_right),
        "softcap": options.softcap,
        "alibi_slopes": problem.slopes,
        "return_attn_probs": request.return_attn_probs,
        "attn_mask": mask if isinstance(mask, Tensor) else describe(mask),
        "whether kv_segment_ids is q's": layout.kv_segments is layout.q_segments,
        "q_offset": options.q_offset if layout.q_offsets is None else layout.q_offsets,
        "sinks": request.sinks,
        "return_lse": request.return_lse,
        "use_backend": options.backend,
        "whether forward mode is on": forward_mode_active(),
        "score_mod and mask_mod, as a checksum": zlib.crc32(repr(program).encode()),
        **{f"captured tensor {i}": tensor for i, tensor in enumerate(captured.values())},
    }
