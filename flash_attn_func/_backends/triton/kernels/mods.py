"""Where score_mod and mask_mod enter the kernels.

The hooks here are those of a call with neither, and state what each must do. ../inlining.py copies
a kernel with the hooks of a program in their place, and its arguments in place of `captured`.

Z is the scaled and capped score, and Y = score_mod(Z). A hook's derivatives are 0 where `visible`
is false, whatever the program gives there.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def positions(
    tile: tl.tensor, first: tl.tensor, token: tl.tensor, BY_KEY: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """q_idx and kv_idx, each along its own axis of the tile."""
    own = (first + tl.arange(0, tile.shape[0])).to(tl.int64)[:, None]
    other = (token + tl.arange(0, tile.shape[1])).to(tl.int64)[None, :]
    if BY_KEY:
        query, key = other, own
    else:
        query, key = own, other
    return query, key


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


@triton.jit
def mask_mod(
    visible: tl.tensor, batch: tl.tensor, sequence: tl.tensor, head: tl.tensor,
    first: tl.tensor, token: tl.tensor, captured: tl.tensor, BY_KEY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The pairs that stay visible."""
    return visible


@triton.jit
def score_mod(
    z: tl.tensor, batch: tl.tensor, sequence: tl.tensor, head: tl.tensor,
    first: tl.tensor, token: tl.tensor, captured: tl.tensor, BY_KEY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Y."""
    return z


@triton.jit
def faulty_pairs(
    visible: tl.tensor, z: tl.tensor, batch: tl.tensor, sequence: tl.tensor, head: tl.tensor,
    first: tl.tensor, token: tl.tensor, captured: tl.tensor, BY_KEY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The visible pairs whose result rests on a bad index or divisor."""
    return visible != visible


@triton.jit
def mod_tangent(
    visible: tl.tensor, z: tl.tensor, t_z: tl.tensor,
    batch: tl.tensor, sequence: tl.tensor, head: tl.tensor,
    first: tl.tensor, token: tl.tensor, captured: tl.tensor, BY_KEY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """tY, which the captured tensors' tangents move too."""
    return tl.where(visible, t_z, 0.0)


@triton.jit
def mod_pullback(
    visible: tl.tensor, z: tl.tensor, d_y: tl.tensor,
    batch: tl.tensor, sequence: tl.tensor, head: tl.tensor,
    first: tl.tensor, token: tl.tensor, captured: tl.tensor,
    BY_KEY: tl.constexpr, TO_CAPTURED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """dZ. If TO_CAPTURED, it also adds to the captured tensors' gradients."""
    return tl.where(visible, d_y, 0.0)


@triton.jit
def mod_curvature(
    visible: tl.tensor, z: tl.tensor, t_z: tl.tensor, d_y: tl.tensor, td_y: tl.tensor,
    batch: tl.tensor, sequence: tl.tensor, head: tl.tensor,
    first: tl.tensor, token: tl.tensor, captured: tl.tensor,
    BY_KEY: tl.constexpr, TO_CAPTURED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The tangent of `mod_pullback`, in its result and in what it adds."""
    return tl.where(visible, td_y, 0.0)
