"""Packed sequences that use only some of their tokens, or that attend in chunks, as plain ones.

Nothing here reads a value, so it needs no sync and works under every transform.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._interface.arguments import PACKED_AXES
from ..._interface.scalars import LONGEST
from ..._interface.tensors import as_broadcast, as_integers, check_rank
from ..._torch_internals.onnx_export import count_reached, lengths_of
from ..._torch_internals.sizes import is_known
from ..._tracing.indices import checked_indices


class Repacked(NamedTuple):
    order: Tensor  # of the tokens: those in use, then the rest, which belong to no sequence
    offsets: Tensor  # the cu_seqlens of the tokens in that order


class Chunks(NamedTuple):
    """Sequences cut at each multiple of a chunk's size. The last chunks may be empty."""

    sequences: Tensor  # (chunks,), the sequence of each
    key_starts: Tensor  # (chunks,), within that sequence
    key_counts: Tensor  # (chunks,)
    query_offsets: Tensor  # (chunks + 1,), their cu_seqlens


def as_offsets(name: str, value: object, device: torch.device) -> Tensor:
    offsets = as_integers(name, value, device)
    if offsets.dim() != 1 or is_known(offsets.shape[0] == 0):
        raise ValueError(f"{name} must have shape (batch + 1,), got {tuple(offsets.shape)}")
    return offsets


def as_per_sequence(name: str, value: object, batch: int, device: torch.device) -> Tensor:
    """(batch,) integers, in their own dtype and not yet checked."""
    if not (type(value) is Tensor and value.dtype is torch.int32 and value.device == device):
        value = as_integers(name, value, device)
    if type(batch) is int and not torch.compiler.is_compiling() and value.shape == (batch,):
        return value
    return as_broadcast(name, value, {"batch": batch}, exact_last=False)


def per_sequence(
    name: str, value: object, batch: int, device: torch.device, stop: int = LONGEST
) -> Tensor:
    return checked_indices(as_per_sequence(name, value, batch, device), stop, name)


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def as_batch(out: Tensor, lse: Tensor, batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Packed results of sequences of one length, as dense ones. Not by `unflatten`, whose sizes
    the TorchScript exporter to ONNX takes for constants."""
    lse = lse.reshape(lse.shape[0], batch, length).transpose(0, 1)
    return out.reshape(batch, length, *out.shape[1:]), lse


def at_most(size: Any, bound: int) -> Any:
    """Under torch.jit.trace a size is a tensor, and `min` would keep the example's choice."""
    if isinstance(size, Tensor):
        return size.clamp(max=bound)
    return torch.sym_min(size, bound) if isinstance(size, torch.SymInt) else min(size, bound)


def token_positions(name: str, offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence and its position there. Tokens past the last offset count as one more
    sequence."""
    ends = torch.cat([offsets[1:], offsets.new_full((1,), tokens)])
    lengths = checked_indices(ends - offsets, tokens + 1, f"each length in {name}")
    first = checked_indices(offsets[:1], 1, f"the first offset in {name}")
    token = torch.arange(tokens, device=offsets.device) + first
    sequence = count_reached(ends, token)
    return sequence, token - (ends - lengths)[sequence]


def positions_from(
    starts: Tensor, offsets: Tensor, tokens: int, advances: bool = True
) -> tuple[Tensor, Tensor]:
    """Each token's position, counted from its sequence's start, and whether it has a sequence.
    One without has position 0."""
    sequence, within = token_positions("cu_seqlens", offsets, tokens)
    in_sequence = sequence < starts.shape[0]
    positions = torch.cat([starts, offsets[:1]])[sequence]
    return positions + within * in_sequence if advances else positions, in_sequence


def used_first(
    side: str, x: Tensor, cu_seqlens: object, seqused: object, leftpad: object = None
) -> Repacked:
    """Sequence b of x, the "q" or "k" side, uses its tokens from leftpad[b] up to seqused[b]."""
    name, tokens = f"cu_seqlens_{side}", x.shape[0]
    offsets = checked_indices(as_offsets(name, cu_seqlens, x.device), tokens + 1, name)
    starts, batch = offsets[:-1], offsets.shape[0] - 1
    # Each check feeds the result, so that a compiler keeps it.
    stops = room = checked_indices(lengths_of(offsets), LONGEST, f"each length in {name}")
    if seqused is not None:
        spare = room - per_sequence(f"seqused_{side}", seqused, batch, x.device)
        stops = room - checked_indices(spare, LONGEST, f"each length in {name} less seqused_{side}")
    lengths = stops
    if leftpad is not None:
        lengths = stops - per_sequence(f"leftpad_{side}", leftpad, batch, x.device)
        lengths = checked_indices(lengths, LONGEST, f"each length in use less leftpad_{side}")
    # A token is in use if an odd number of these edges lie at or before it.
    edges = torch.stack([starts + stops - lengths, starts + stops], 1).flatten()
    positions = torch.arange(tokens, device=x.device) + offsets.new_zeros(1)  # mapped as they are
    unused = 1 - count_reached(edges, positions) % 2
    # Distinct keys, as ONNX has no stable sort.
    return Repacked((unused * tokens + positions).argsort(), offsets_of(lengths))


def keys_in_use(
    k: Tensor, v: Tensor, cu_seqlens: object, seqused: object, leftpad: object = None
) -> tuple[Tensor, Tensor, Tensor]:
    """k, v and their offsets, after `used_first`."""
    for name, tensor in (("k", k), ("v", v)):
        check_rank(name, tensor, PACKED_AXES)
    if k.shape[0] != v.shape[0]:
        raise ValueError(f"k and v must have one length, got {k.shape[0]} and {v.shape[0]}")
    order, offsets = used_first("k", k, cu_seqlens, seqused, leftpad)
    return k[order], v[order], offsets


def checked_lengths(name: str, offsets: Tensor, tokens: int) -> Tensor:
    first = checked_indices(offsets[:1], 1, f"the first offset in {name}")
    offsets = checked_indices(offsets, tokens + 1, name)
    return checked_indices(lengths_of(offsets), LONGEST, f"each length in {name}") + first


def chunk_of(positions: Tensor, chunk: int) -> Tensor:
    """Not `//`, which the TorchScript exporter to ONNX rounds towards 0."""
    return positions.div(chunk, rounding_mode="floor")


def cut_into_chunks(
    lengths_q: Tensor, lengths_k: Tensor, chunk: int, tokens: int, *, every_key: bool
) -> Chunks:
    """The chunks that hold queries, or with `every_key` also the others. `tokens` is at least the
    total of the queries, plus in that case the total of the keys.

    The last query stands at the last key, in each chunk as in the whole, so windows keep their
    meaning. Queries before the first key fall in chunks that have no keys.
    """
    batch = lengths_q.shape[0]
    first_query = lengths_k - lengths_q
    first = chunk_of(first_query.clamp(max=0) if every_key else first_query, chunk)
    offsets = offsets_of((lengths_k + chunk - 1) // chunk - first)
    # Only a sequence's first and last chunk can be short, which bounds the count by the sizes.
    count = 2 * batch + at_most(batch, 1) * (tokens // chunk)
    index = torch.arange(count, device=first.device) + offsets[:1]
    sequences = count_reached(offsets[1:-1], index)
    start = (index + (first - offsets[:-1])[sequences]) * chunk
    stop = torch.minimum(start + chunk, lengths_k[sequences])
    key_starts = start.clamp(min=0)
    query_counts = (stop - torch.maximum(start, first_query[sequences])).clamp(min=0)
    return Chunks(sequences, key_starts, (stop - key_starts).clamp(min=0), offsets_of(query_counts))
