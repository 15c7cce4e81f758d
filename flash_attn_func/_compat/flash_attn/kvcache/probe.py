"""The probe of a fused KV-cache kernel, which no `Problem` describes since it also writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...._api.use_backend import use_backend
from ...._backends.probe import verdicts
from ...._backends.probe.comparison import errors_as_faults, require_close
from ...._problem import UNBOUNDED
from .arguments import Step

Run = Callable[[Step], tuple[Tensor, Tensor]]

_BATCH, _ROWS, _SEVERAL = 2, 3, 5
_LENGTHS, _LEFTPAD, _CAPACITY = (139, 61), (7, 23), 203
_LEFT, _RIGHT, _FAR = 37, 3, 2**20  # window sides; the last is wider than the cache
_OPERANDS = "k", "cos", "slopes", "cache_rows", "leftpad", "block_table"
_USERS_NAMES = "new keys", "rotary", "ALiBi", "cache_batch_idx", "cache_leftpad", "block_table"


class _Recipe(NamedTuple):
    """What can select a kernel, beyond the dtype, head dims and operands that a Subject names."""

    queries: int
    new_tokens: int
    kv_heads: int
    group: int
    page_size: int
    rotary_columns: int
    interleaved: bool
    window: tuple[int, int]
    has_one_length: bool


def is_proved(step: Step, fused: Run, plain: Run, backend: str = "flash_attn_2") -> bool:
    """Whether `fused`, a kernel of `backend`, may take this step. If its probe is due, it has to
    match `plain` on a small step, in its results and in both caches."""
    if not verdicts.applies_to(step.q.device.type):
        return True
    pairs = zip(_OPERANDS, _USERS_NAMES, strict=True)
    used = [users_name for name, users_name in pairs if getattr(step, name) is not None]
    used += ["softcap"] if step.softcap else []
    subject = verdicts.Subject.of(backend, "KV-cache step", step.q, step.v_cache, used)
    recipe = _recipe(step)
    trial = partial(_run_trial, step, recipe, fused, plain)
    return verdicts.why_unproved(subject, recipe, trial) is None


def _recipe(step: Step) -> _Recipe:
    (_, queries, heads, _), kv_heads = step.q.shape, step.k_cache.shape[2]

    def side(given: int, narrow: int) -> int:
        return given if given in (UNBOUNDED, 0) else narrow if given < step.capacity else _FAR

    return _Recipe(
        queries=queries if queries <= 1 else _SEVERAL,
        new_tokens=step.new_tokens if step.new_tokens <= 1 else _SEVERAL,
        kv_heads=min(kv_heads, 2),
        group=min(heads // kv_heads, 2),
        page_size=0 if step.block_table is None else step.k_cache.shape[1],
        rotary_columns=0 if step.cos is None else step.cos.shape[1],
        interleaved=step.interleaved,
        window=(side(step.window[0], _LEFT), side(step.window[1], _RIGHT)),
        has_one_length=not isinstance(step.lengths, Tensor),
    )


def _small_step(step: Step, recipe: _Recipe) -> Step:
    """On the CPU."""
    generator, dtype = torch.Generator().manual_seed(0), step.q.dtype

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def if_used(name: str, value: Tensor) -> Tensor | None:
        return None if getattr(step, name) is None else value

    page, heads = recipe.page_size, recipe.kv_heads * recipe.group
    pages = -(-(page + _CAPACITY) // page) if page else 0
    capacity = pages * page or _CAPACITY
    slots = (_BATCH * pages + 1, page) if page else (_ROWS, capacity)
    dim, v_dim = step.q.shape[3], step.v_cache.shape[3]
    lengths = torch.tensor(_LENGTHS) + torch.tensor([page, 0])
    angles = 3 * normal(capacity, recipe.rotary_columns)
    blocks = torch.randperm(_BATCH * pages, generator=generator) + 1
    return replace(
        step,
        q=normal(_BATCH, recipe.queries, heads, dim),
        k_cache=normal(*slots, recipe.kv_heads, dim),
        v_cache=normal(*slots, recipe.kv_heads, v_dim),
        k=if_used("k", normal(_BATCH, recipe.new_tokens, recipe.kv_heads, dim)),
        v=if_used("v", normal(_BATCH, recipe.new_tokens, recipe.kv_heads, v_dim)),
        cos=if_used("cos", angles.cos()),
        sin=if_used("sin", angles.sin()),
        slopes=if_used("slopes", 0.03 * normal(_BATCH, heads).float().abs()),
        softmax_scale=0.9 * dim**-0.5,
        window=recipe.window,
        softcap=2.0 if step.softcap else 0.0,
        capacity=capacity,
        lengths=int(lengths[0]) if recipe.has_one_length else lengths,
        cache_rows=if_used("cache_rows", torch.tensor([_ROWS - 1, 0])),
        leftpad=if_used("leftpad", torch.tensor(_LEFTPAD)),
        block_table=if_used("block_table", blocks.view(_BATCH, pages)),
    )


def _converted(step: Step, convert: Callable[[Tensor], Tensor]) -> Step:
    values = {field.name: getattr(step, field.name) for field in fields(step)}
    return Step(**{n: convert(x) if isinstance(x, Tensor) else x for n, x in values.items()})  # type: ignore[arg-type]


def _run_trial(step: Step, recipe: _Recipe, fused: Run, plain: Run) -> None:
    small = _small_step(step, recipe)
    placed = _converted(small, lambda tensor: tensor.to(step.q.device, copy=True))
    exact = _converted(small, lambda t: t.double() if t.is_floating_point() else t)
    with errors_as_faults():
        out, lse, k_cache, v_cache = (
            tensor.cpu() for tensor in (*fused(placed), placed.k_cache, placed.v_cache)
        )
    with use_backend("tiled"):
        expected_out, expected_lse = plain(exact)
    dtype = small.q.dtype
    require_close("k_cache", k_cache, exact.k_cache, dtype)
    require_close("v_cache", v_cache, exact.v_cache, dtype)
    require_close("out", out, expected_out, dtype)
    require_close("lse", lse, expected_lse, dtype, size=1.0)
