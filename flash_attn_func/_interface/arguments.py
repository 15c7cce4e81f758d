"""Validation of the public arguments, and their translation into a Problem."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._problem import Inputs, Layout, Options, Problem, accumulation_dtype
from .._torch_internals import has_values, is_vmapped
from .forcing import forced
from .paging import gather_pages
from .scalars import (
    as_bool,
    as_dropout_p,
    as_int,
    as_scale,
    as_softcap,
    as_window,
    describe,
)
from .tensors import as_broadcast, as_floats, as_integers, check_rank

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DENSE_AXES = ("batch", "seqlen", "heads", "headdim")
PACKED_AXES = ("total", "heads", "headdim")
_PAGED_AXES = ("blocks", "page_size", "heads", "headdim")


class Request(NamedTuple):
    """A validated call: the forward problem, and what is done with its result."""

    problem: Problem
    sinks: Tensor | None  # (H,)
    return_lse: bool
    return_attn_probs: bool


def dense_request(q: Tensor, k: Tensor, v: Tensor, *options: Any, **named: Any) -> Request:
    """The options are those of `flash_attn_func`."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, DENSE_AXES)
    if q.shape[0] != k.shape[0]:
        raise ValueError(f"q and k must have one batch size, got {_shapes(q=q, k=k)}")
    return _request(*_checked_qkv(q, k, v), Layout(), 0, 0, *options, **named)


def packed_request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    *options: Any,
    block_table: Any = None,
    **named: Any,
) -> Request:
    """The options are those of `flash_attn_varlen_func`."""
    check_rank("q", q, PACKED_AXES)
    for name, tensor in (("k", k), ("v", v)):
        check_rank(name, tensor, PACKED_AXES if block_table is None else _PAGED_AXES)
    q, k, v = _checked_qkv(q, k, v)
    cu_q = _as_offsets("cu_seqlens_q", cu_seqlens_q, q.device)
    same = cu_seqlens_k is cu_seqlens_q
    cu_k = cu_q if same else _as_offsets("cu_seqlens_k", cu_seqlens_k, q.device)
    if cu_q.shape[1] != cu_k.shape[1]:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must have one length, "
            f"got {cu_q.shape[1]} and {cu_k.shape[1]}"
        )
    longest_q = _as_max_seqlen("max_seqlen_q", max_seqlen_q, q.shape[0])
    longest_k = _as_max_seqlen("max_seqlen_k", max_seqlen_k, math.prod(k.shape[:-2]))
    if block_table is not None:
        k, v = gather_pages(k, v, block_table, cu_k[0], longest_k)
    layout = Layout(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k)
    q, k, v = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)
    return _request(q, k, v, layout, longest_q, longest_k, *options, **named)


def _request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    max_seqlen_q: int,
    max_seqlen_k: int,
    /,
    dropout_p: Any = 0.0,
    softmax_scale: Any = None,
    causal: Any = False,
    window_size: Any = None,
    softcap: Any = 0.0,
    alibi_slopes: Any = None,
    deterministic: Any = False,
    return_attn_probs: Any = False,
    attn_mask: Any = None,
    q_segment_ids: Any = None,
    kv_segment_ids: Any = None,
    q_offset: Any = None,
    sinks: Any = None,
    return_lse: Any = False,
) -> Request:
    return_lse = as_bool("return_lse", return_lse)
    return_attn_probs = as_bool("return_attn_probs", return_attn_probs)
    if return_lse and return_attn_probs:
        raise ValueError("return_lse=True cannot be combined with return_attn_probs=True")

    batch, _, heads, _ = q.shape
    sequences = 1 if layout.cu_seqlens_q is None else layout.cu_seqlens_q.shape[1] - 1
    if alibi_slopes is not None:
        slopes = as_floats("alibi_slopes", alibi_slopes, q.device, accumulation_dtype(q.dtype))
        axes = {"batch": batch * sequences, "heads": heads}
        alibi_slopes = as_broadcast("alibi_slopes", slopes, axes).view(batch, sequences, heads)
    if sinks is not None:
        sinks = as_floats("sinks", sinks, q.device, accumulation_dtype(q.dtype))
        sinks = as_broadcast("sinks", sinks, {"heads": heads})
    if attn_mask is not None:
        attn_mask = _as_mask(attn_mask, q, k)
    if q_segment_ids is not None or kv_segment_ids is not None:
        layout = _with_segments(layout, q_segment_ids, kv_segment_ids, q, k)
    if isinstance(q_offset, (Tensor, list, tuple)) or getattr(q_offset, "ndim", 0) > 0:
        offsets = as_integers("q_offset", q_offset, q.device)
        offsets = as_broadcast("q_offset", offsets, {"batch": batch * sequences}, exact_last=False)
        layout, q_offset = layout._replace(q_offsets=offsets.view(batch, sequences)), None
    if isinstance(softmax_scale, Tensor):
        q, softmax_scale = _scaled(q, softmax_scale), 1.0

    options = Options(
        max_seqlen_q,
        max_seqlen_k,
        None if q_offset is None else as_int("q_offset", q_offset),
        *as_window(window_size, causal),
        None if softmax_scale is None else as_scale(softmax_scale),
        as_softcap(softcap),
        as_dropout_p(dropout_p),
        False,
        as_bool("deterministic", deterministic),
        forced.name,
    )
    problem = Problem(
        (Inputs(q, k, v, attn_mask, alibi_slopes),),
        layout,
        options,
        return_dmask=return_attn_probs and options.dropout_p > 0,
    )
    return Request(problem, sinks, return_lse, return_attn_probs)


def _shapes(**tensors: Tensor) -> str:
    return " and ".join(f"{name} of shape {tuple(t.shape)}" for name, t in tensors.items())


def _checked_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Check what dense and packed input share, and cast under autocast as SDPA does."""
    device = q.device
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dtype not in _DTYPES:
            raise TypeError(
                f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}"
            )
        if tensor.device != device:
            raise ValueError(f"{name} must be on q's device, {device}, got {tensor.device}")
    kind = device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        q, k, v = (x if x.dtype is torch.float64 else x.to(dtype) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    *_, heads, dim = q.shape
    *k_lengths, kv_heads, k_dim = k.shape
    *v_lengths, v_heads, v_dim = v.shape
    if k_lengths != v_lengths or kv_heads != v_heads:
        raise ValueError(f"k and v may differ only in head dim, got {_shapes(k=k, v=v)}")
    if dim != k_dim or dim == 0 or v_dim == 0:
        raise ValueError(
            f"q and k must have one head dim, and none may be 0, got {_shapes(q=q, k=k, v=v)}"
        )
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"the heads of k must divide the heads of q, got {kv_heads} and {heads}")
    return q, k, v


def _scaled(q: Tensor, scale: Tensor) -> Tensor:
    if scale.numel() != 1 or scale.is_complex():
        raise ValueError(f"softmax_scale must be one real number, got {describe(scale)}")
    return (q * scale.reshape(()).to(q.device)).to(q.dtype)


def _as_offsets(name: str, value: Any, device: torch.device) -> Tensor:
    offsets = as_integers(name, value, device, dtype=None)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} must have shape (batch + 1,), got {tuple(offsets.shape)}")
    if offsets.dtype is torch.int64:  # a wrapped value could pass for a valid one
        offsets = offsets.clamp(-1, 2**31 - 1)
    return offsets.to(torch.int32).unsqueeze(0)


def _as_max_seqlen(name: str, value: Any, tokens: int) -> int:
    if isinstance(value, Tensor) and (is_vmapped(value) or not has_values(value)):
        return tokens  # the value cannot be read, and any upper bound serves
    longest = as_int(name, value)
    if isinstance(longest, int) and longest < 0:
        raise ValueError(f"{name} must not be negative, got {longest}")
    return longest


def _as_mask(mask: Any, q: Tensor, k: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or (mask.dtype is not torch.bool and mask.dtype not in _DTYPES):
        raise TypeError(f"attn_mask must be a bool or floating tensor, got {describe(mask)}")
    if mask.device != q.device:
        raise ValueError(f"attn_mask must be on q's device, {q.device}, got {mask.device}")
    axes = {"batch": q.shape[0], "heads": q.shape[2], "q": q.shape[1], "k": k.shape[1]}
    as_broadcast("attn_mask", mask, axes, exact_last=False)
    return mask[(None,) * (4 - mask.dim())]


def _with_segments(layout: Layout, q_ids: Any, kv_ids: Any, q: Tensor, k: Tensor) -> Layout:
    if q_ids is None:
        raise ValueError("kv_segment_ids needs q_segment_ids too, got None")
    if kv_ids is None and q.shape[1] != k.shape[1]:
        raise ValueError(
            f"kv_segment_ids is needed for {q.shape[1]} queries and {k.shape[1]} keys, got None"
        )

    def checked(name: str, ids: Any, length: int) -> Tensor:
        axes = {"batch": q.shape[0], "length": length}
        return as_broadcast(name, as_integers(name, ids, q.device), axes)

    q_ids = checked("q_segment_ids", q_ids, q.shape[1])
    kv_ids = q_ids if kv_ids is None else checked("kv_segment_ids", kv_ids, k.shape[1])
    return layout._replace(q_segments=q_ids, kv_segments=kv_ids)
