"""Checks of tensor values: an assert without a sync on a device that has one, else an exception."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from .._problem import Problem, present
from .._torch_internals import assert_on_device, version

# Where nothing runs after a failed assert, so that a check once launched need not be repeated.
_ASSERTS_ARE_FINAL = ("cuda", "meta")
LENGTHS_IN_TABLE = "each length in cu_seqlens_k, given block_table,"
_last_checked: dict[str, object] = {}


def require(condition: Tensor, rule: str, describe: Callable[[], object]) -> None:
    """Fail with `rule` unless every element of `condition` holds."""
    if not condition.is_cpu:
        with suppress(NotImplementedError):  # as on MPS before torch 2.13
            return assert_on_device(condition.all(), rule)
    if not condition.all():
        raise ValueError(f"{rule}, got {describe()}")


def _summary(values: Tensor) -> str:
    flat = values.squeeze(0)
    return str(flat.tolist() if flat.numel() <= 32 else flat)


def _fingerprint(offsets: Tensor, *limits: int) -> object | None:
    """What makes a check the same as an earlier one, or None if it must always run."""
    if offsets.device.type not in _ASSERTS_ARE_FINAL or offsets.is_inference():  # has no version
        return None
    view = offsets.storage_offset(), offsets.shape, offsets.stride()
    # A captured check runs at each replay and not before, so neither kind stands in for the other.
    captured = offsets.is_cuda and torch.cuda.is_current_stream_capturing()
    return weakref.ref(offsets.untyped_storage()), version(offsets), view, limits, captured


def check_once(
    name: str, values: Tensor, limits: tuple[int, ...], check: Callable[[], None]
) -> None:
    """Every layer of a model passes the same values, and a check costs several kernel launches."""
    fingerprint = _fingerprint(values, *limits)
    if fingerprint is None or fingerprint != _last_checked.get(name):
        check()
        _last_checked[name] = fingerprint


def _check_side(offsets: Tensor, tokens: int, longest: int, side: str) -> None:
    check = partial(_check_offsets, offsets, tokens, longest, side)
    check_once(f"offsets of {side}", offsets, (tokens, longest), check)


def _check_offsets(offsets: Tensor, tokens: int, longest: int, side: str) -> None:
    name = f"cu_seqlens_{side}"
    lengths = offsets.diff()
    ordered = (lengths >= 0).all(-1) & (offsets[..., 0] == 0) & (offsets[..., -1] <= tokens)
    require(
        ordered,
        f"{name} must start at 0, never decrease and end within the {tokens} tokens of {side}",
        lambda: _summary(offsets),
    )
    require(
        lengths <= min(longest, tokens),
        f"max_seqlen_{side} must be at least the longest sequence in {name}",
        lambda: f"{longest} for a length of {int(lengths.max())}",
    )


def check_range(indices: Tensor, stop: int, name: str) -> None:
    valid = (indices >= 0) & (indices < stop)
    require(valid, f"{name} must be at least 0 and below {stop}", lambda: int(indices[~valid][0]))


def _check_pages(table: Tensor, offsets: Tensor, blocks: int, page_size: int) -> None:
    pages, lengths = table.shape[-1], offsets.long().diff()
    check_range(lengths, pages * page_size + 1, LENGTHS_IN_TABLE)
    unused = torch.arange(pages, device=table.device) * page_size >= lengths.unsqueeze(-1)
    valid = unused | (table >= 0) & (table < blocks)
    require(
        valid, f"block_table must be at least 0 and below {blocks}", lambda: int(table[~valid][0])
    )


def check_sequence_offsets(problem: Problem) -> None:
    layout, options = problem.layout, problem.options
    queries = present(layout.cu_seqlens_q), problem.q.shape[-3], options.max_seqlen_q
    keys = present(layout.cu_seqlens_k), problem.k.shape[-3], options.max_seqlen_k
    _check_side(*queries, "q")
    if layout.block_table is not None:
        _check_pages(layout.block_table, keys[0], *problem.k.shape[-4:-2])
        keys = keys[0], torch.iinfo(torch.int32).max, keys[2]  # sequences may share pages
    if queries[0] is not keys[0] or queries[1:] != keys[1:]:
        _check_side(*keys, "k")
