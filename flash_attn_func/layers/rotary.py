"""Rotary position embeddings, as `flash_attn.layers.rotary`, in plain torch ops."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from .._functions.rotation import check_tables, rotate
from .._interface.arguments import DENSE_AXES, PACKED_AXES
from .._interface.scalars import LONGEST, as_bool, as_size
from .._interface.tensors import as_broadcast, as_integers, check_rank, unpack
from .._ops.value_checks import checked_indices

__all__ = [
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
]

_POSITIONS = "each position, with seqlen_offsets, as a row of cos and sin,"


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first rotary_dim features of each head. Differentiable in x, cos and sin.

    Args:
        x: (batch, seqlen, heads, headdim), or (total, heads, headdim) with `cu_seqlens`.
        cos: (positions, rotary_dim / 2).
        sin: As cos.
        interleaved: Pair feature 2i with 2i + 1, rather than i with i + rotary_dim / 2.
        inplace: Overwrite x. Where autograd forbids that, warn and return a new tensor.
        seqlen_offsets: The position of each sequence's first token: an int, or (batch,).
        cu_seqlens: (batch + 1,) offsets. Tokens past the last one are left as they are.
        max_seqlen: Not needed.
    """
    check_rank("x", x, DENSE_AXES if cu_seqlens is None else PACKED_AXES)
    inplace = as_bool("inplace", inplace)
    rotated = _rotated(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, inplace)
    return _overwritten(x, rotated) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """`apply_rotary_emb` in place on q and k; `cos_k` and `sin_k` default to q's tables.

    qkv is (batch, seqlen, 3, heads, headdim), or (batch, seqlen, num_heads_q + 2 * kv_heads,
    headdim).
    """
    if isinstance(qkv, Tensor) and qkv.dim() == 4:
        heads = as_size("num_heads_q", num_heads_q)
        kv_heads = (qkv.shape[2] - heads) // 2
        if heads + 2 * kv_heads != qkv.shape[2] or heads <= 0 or kv_heads <= 0:
            raise ValueError(
                f"num_heads_q must leave k and v equal shares of {qkv.shape[2]} heads, got {heads}"
            )
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 2)
    else:
        q, k, v = unpack("qkv", qkv, DENSE_AXES)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = _rotated(q, cos, sin, interleaved, seqlen_offsets)
    k = _rotated(k, cos_k, sin_k, interleaved, seqlen_offsets)
    return _overwritten(qkv, torch.cat([q, k, v], 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """`apply_rotary_emb` in place on the k of kv, (batch, seqlen, 2, heads, headdim)."""
    k, v = unpack("kv", kv, DENSE_AXES)
    return _overwritten(kv, torch.stack([_rotated(k, cos, sin, interleaved, seqlen_offsets), v], 2))


def _rotated(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
    will_overwrite: bool = True,
) -> Tensor:
    check_tables(("cos", "sin"), cos, sin, x)
    interleaved = as_bool("interleaved", interleaved)
    if will_overwrite and torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        x = x.clone()  # their gradients need it
    if cu_seqlens is not None:
        rows, in_sequence = _packed_positions(x, cu_seqlens, offsets)
        rows = checked_indices(rows, cos.shape[0], _POSITIONS)
        return torch.where(in_sequence, rotate(x, cos[rows], sin[rows], interleaved), x)
    batch, length = x.shape[:2]
    if isinstance(offsets, int):
        if not 0 <= offsets <= cos.shape[0] - length:
            raise ValueError(
                f"cos and sin have {cos.shape[0]} rows, which do not cover {length} positions "
                f"from seqlen_offsets={offsets}"
            )
        span = slice(offsets, offsets + length)
        return rotate(x, cos[span], sin[span], interleaved)
    rows = _per_sequence(offsets, batch, x)[:, None] + torch.arange(length, device=x.device)
    rows = checked_indices(rows, cos.shape[0], _POSITIONS)
    return rotate(x, cos[rows], sin[rows], interleaved)


def _per_sequence(offsets: int | Tensor, batch: int, x: Tensor) -> Tensor:
    if isinstance(offsets, int):
        if abs(offsets) > LONGEST:
            raise ValueError(f"seqlen_offsets must be a row of cos and sin, got {offsets}")
        return torch.full((batch,), offsets, device=x.device)
    offsets = as_integers("seqlen_offsets", offsets, x.device)
    return as_broadcast("seqlen_offsets", offsets, {"batch": batch}, exact_last=False)


def _packed_positions(
    x: Tensor, cu_seqlens: Tensor, offsets: int | Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's position, and whether it is in a sequence at all."""
    bounds, tokens = as_integers("cu_seqlens", cu_seqlens, x.device), x.shape[0]
    if bounds.dim() != 1 or bounds.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape (batch + 1,), got {tuple(bounds.shape)}")
    # The tokens past the last offset count as one more sequence.
    ends = torch.cat([bounds[1:], bounds.new_full((1,), tokens)])
    # They sum to the tokens, so any bound serves, and a trace would keep this call's count.
    stop = LONGEST if torch.jit.is_tracing() else tokens + 1
    lengths = checked_indices(ends - bounds, stop, "each length in cu_seqlens")
    first = checked_indices(bounds[:1], 1, "the first offset in cu_seqlens")
    token = torch.arange(tokens, device=x.device) + first
    sequence = torch.searchsorted(ends, token, right=True)
    in_sequence = token < bounds[-1]
    starts = torch.cat([_per_sequence(offsets, bounds.shape[0] - 1, x), first])
    return (token + (starts - ends + lengths)[sequence]) * in_sequence, in_sequence[:, None, None]


def _overwritten(x: Tensor, values: Tensor) -> Tensor:
    """flash-attn hides its write from autograd, so its callers pass leaves and split views."""
    try:
        return x.copy_(values)
    except RuntimeError as refusal:
        if "in-place" not in str(refusal) and "inplace" not in str(refusal):
            raise
        warnings.warn(
            "the rotary embedding cannot overwrite its input, so use the tensor that it returns: "
            f"{refusal}",
            stacklevel=3,
        )
        return values
