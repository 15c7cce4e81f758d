"""Where score_mod and mask_mod enter the kernels.

../hooks.py writes a program as the device functions below, and the kernels take those in a
`Program`. Z is the scaled and capped score, and Y = score_mod(Z). Each hook's last arguments are
the tile's `Coordinates` and the program's `Captured`.

    mask_mod()                                    the pairs that it leaves visible
    score_mod(z)                                  Y
    faulty_pairs(z)                               the pairs that rest on a bad index or divisor
    tangent(visible, z, t_z)                      tY, which captured tensors' tangents move too
    pullback(visible, z, d_y, ADDS)               dZ; it ADDS to captured tensors' gradients
    curvature(visible, z, t_z, d_y, td_y, ADDS)   the tangent of all that `pullback` gives

A derivative is 0 where `visible` is false, whatever the program gives there.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .geometry import Tile


class Coordinates(NamedTuple):
    batch: tl.tensor
    sequence: tl.tensor
    head: tl.tensor
    query: tl.tensor  # q_idx and kv_idx, each along its own axis of the tile
    key: tl.tensor


@triton.jit
def coordinates(tile: Tile, OWN: tl.constexpr, BY_KEY: tl.constexpr) -> Coordinates:
    own = (tile.own.first + tl.arange(0, OWN)).to(tl.int64)[:, None]
    other = (tile.token + tl.arange(0, tile.valid.shape[0])).to(tl.int64)[None, :]
    if BY_KEY:
        query, key = other, own
    else:
        query, key = own, other
    return Coordinates(tile.own.batch, tile.own.sequence, tile.head, query, key)


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A negative index wraps, and one that is still out of range moves to the nearer end."""
    return tl.minimum(tl.maximum(tl.where(index < 0, index + size, index), 0), size - 1)


@triton.jit
def scatter_add(
    tensor: tl.tensor, offsets: tl.tensor, terms: tl.tensor, visible: tl.tensor
) -> None:
    """Pairs that share their element along a whole axis are summed first. `tensor` is in float64,
    since one element can gain a term from every pair."""
    terms = tl.where(visible, terms, 0.0)
    if offsets.shape[1] == 1:
        terms = tl.sum(terms, 1)[:, None]
    if offsets.shape[0] == 1:
        terms = tl.sum(terms, 0)[None, :]
    tl.atomic_add(tensor + offsets, terms.to(tl.float64), terms != 0, sem="relaxed")
