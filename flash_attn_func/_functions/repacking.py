"""Packed sequences that use only some of their tokens, or that attend in chunks, as plain ones.

Nothing here reads a value, so it needs no sync and works under every transform.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._interface.arguments import PACKED_AXES
from .._interface.scalars import LONGEST
from .._interface.tensors import as_broadcast, as_integers, check_rank
from .._ops.value_checks import checked_indices
from .._torch_internals.onnx_export import count_reached, lengths_of


class Repacked(NamedTuple):
    order: Tensor  # of the tokens: those in use, then the rest, which belong to no sequence
    offsets: Tensor  # the cu_seqlens of the tokens in that order


def as_offsets(name: str, value: object, device: torch.device) -> Tensor:
    offsets = as_integers(name, value, device)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} must have shape (batch + 1,), got {tuple(offsets.shape)}")
    return offsets


def per_sequence(name: str, value: object, batch: int, device: torch.device) -> Tensor:
    counts = as_broadcast(
        name, as_integers(name, value, device), {"batch": batch}, exact_last=False
    )
    return checked_indices(counts, LONGEST, name)


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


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


def chunk_offsets(cu_q: Tensor, cu_k: Tensor, longest_k: int, chunk: int) -> tuple[Tensor, Tensor]:
    """Offsets that make a sequence of each `chunk` keys and the queries at their positions.

    The last query stands at the last key, in each chunk as in the whole, so windows keep their
    meaning. Queries before the first key form one more sequence, which has no keys.
    """
    lengths_k = checked_indices(lengths_of(cu_k), longest_k + 1, "each length in cu_seqlens_k")
    lengths_q = checked_indices(lengths_of(cu_q), LONGEST, "each length in cu_seqlens_q")
    lengths_k, lengths_q = lengths_k[:, None], lengths_q[:, None]
    firsts = torch.arange(0, longest_k + chunk, chunk, device=cu_k.device)
    key_starts = torch.minimum(firsts, lengths_k)
    query_starts = (key_starts + lengths_q - lengths_k).clamp(min=0)

    def absolute(starts: Tensor, offsets: Tensor) -> Tensor:
        return torch.cat([offsets[:1], (offsets[:-1, None] + starts).flatten()])

    return absolute(query_starts, cu_q), absolute(key_starts, cu_k)
