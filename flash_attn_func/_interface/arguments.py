"""Validation of the public arguments, and their translation into a Problem."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._mods.callables import recording_of, with_program
from .._problem import (
    Inputs,
    Layout,
    Options,
    Problem,
    ResultLayout,
    accumulation_dtype,
    device_type,
    is_autocasting,
    named,
)
from .._problem.keeping import is_recorded, savable
from .._settings import this_thread
from .._torch_internals.sizes import are_assured_equal, is_assured
from .._torch_internals.tracers import is_jit_tracing, is_readable
from .band import within_range, without_idle_sides
from .paging import as_block_table, with_pages_copied
from .scalars import LONGEST, as_bool, as_dropout_p, as_int, as_window, describe
from .scale import as_softcap, with_scale
from .tensors import (
    as_broadcast,
    as_floats,
    as_int32,
    as_integers,
    as_sinks,
    attention_dtype,
    check_rank,
)

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MASK_DTYPES = (torch.bool, *_DTYPES)
_DENSE = Layout()
DENSE_AXES = ("batch", "seqlen", "heads", "headdim")
PACKED_AXES = ("total", "heads", "headdim")
PAGED_AXES = ("blocks", "page_size", "heads", "headdim")


class Request(NamedTuple):
    """A validated call: the forward problem, and what is done with its result."""

    problem: Problem
    dtype: torch.dtype  # of the result; a tensor scale may have widened q, k and v
    sinks: Tensor | None  # (H,)
    return_lse: bool
    return_attn_probs: bool

    @property
    def uses_lse(self) -> bool:
        """Whether a derivative may flow through the lse."""
        return self.return_lse or self.sinks is not None

    def with_result_layout(self, layout: ResultLayout) -> Request:
        return self._replace(problem=self.problem._replace(result_layout=layout))


def dense_request(q: Tensor, k: Tensor, v: Tensor, **options: object) -> Request:
    """The options are those of `flash_attn_func`."""
    check_rank("q", q, DENSE_AXES)
    check_rank("k", k, DENSE_AXES)
    check_rank("v", v, DENSE_AXES)
    if not is_assured(q.shape[0] == k.shape[0]):
        raise ValueError(f"q and k must have one batch size, got {_shapes(q=q, k=k)}")
    q, k, v = _checked_qkv(q, k, v)
    return _request(q, k, v, _DENSE, 0, 0, **options)


def heads_first_request(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: object
) -> Request:
    """For (batch, heads, length, dim) tensors and a mask whose shapes the caller has checked.
    The options must be scalars or functions."""
    q, k, v = _with_one_dtype(q, k, v)
    return _request(q, k, v, _DENSE, 0, 0, mask, True, **options)


def packed_request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: object,
    cu_seqlens_k: object,
    max_seqlen_q: object,
    max_seqlen_k: object,
    *,
    block_table: object = None,
    **options: object,
) -> Request:
    """The options are those of `flash_attn_varlen_func`."""
    check_rank("q", q, PACKED_AXES)
    for name, tensor in (("k", k), ("v", v)):
        check_rank(name, tensor, PACKED_AXES if block_table is None else PAGED_AXES)
    q, k, v = _checked_qkv(q, k, v)
    cu_q = _as_offsets("cu_seqlens_q", cu_seqlens_q, q.device)
    same = cu_seqlens_k is cu_seqlens_q
    cu_k = cu_q if same else _as_offsets("cu_seqlens_k", cu_seqlens_k, q.device)
    if not is_assured(cu_q.shape[1] == cu_k.shape[1]):
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must have one length, "
            f"got {cu_q.shape[1]} and {cu_k.shape[1]}"
        )
    longest_q = as_max_seqlen("max_seqlen_q", max_seqlen_q, q.shape[0])
    longest_k = as_max_seqlen("max_seqlen_k", max_seqlen_k, math.prod(k.shape[:-2]))
    layout = Layout(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k)
    if block_table is None:
        k, v = k.unsqueeze(0), v.unsqueeze(0)
    else:
        layout = layout._replace(
            block_table=as_block_table(block_table, cu_k.shape[1] - 1, q.device)
        )
    request = _request(q.unsqueeze(0), k, v, layout, longest_q, longest_k, **options)
    if block_table is None:
        return request
    problem = request.problem
    # Who draws a dropout mask must not depend on whether autograd records the call.
    if problem.options.dropout_p or is_recorded(*named(problem.inputs[0]).values()):
        return request._replace(problem=with_pages_copied(problem))
    return request


def _request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    max_seqlen_q: int,
    max_seqlen_k: int,
    mask: Tensor | None = None,
    heads_first: bool = False,
    /,
    *,
    dropout_p: object = 0.0,
    softmax_scale: object = None,
    causal: object = False,
    window_size: object = None,
    softcap: object = 0.0,
    alibi_slopes: object = None,
    deterministic: object = False,
    return_attn_probs: object = False,
    attn_mask: object = None,
    q_segment_ids: object = None,
    kv_segment_ids: object = None,
    q_offset: object = None,
    sinks: object = None,
    return_lse: object = False,
    score_mod: object = None,
    mask_mod: object = None,
) -> Request:
    return_lse = as_bool("return_lse", return_lse)
    return_attn_probs = as_bool("return_attn_probs", return_attn_probs)
    if return_lse and return_attn_probs:
        raise ValueError("return_lse=True cannot be combined with return_attn_probs=True")

    batch, _, heads, _ = q.shape
    sequences = 1 if layout.cu_seqlens_q is None else layout.cu_seqlens_q.shape[1] - 1
    slopes = sink_logits = None
    if alibi_slopes is not None:
        slopes = as_floats("alibi_slopes", alibi_slopes, q.device, accumulation_dtype(q.dtype))
        axes = {"batch": batch * sequences, "heads": heads}
        slopes = as_broadcast("alibi_slopes", savable(slopes), axes).view(batch, sequences, heads)
    if sinks is not None:
        sink_logits = as_sinks("sinks", sinks, q)
    if attn_mask is not None:
        mask = _as_mask(attn_mask, q, k)
    if q_segment_ids is not None or kv_segment_ids is not None:
        layout = _with_segments(layout, q_segment_ids, kv_segment_ids, q, k)

    window, offset = as_window(window_size, causal), None
    if q_offset is None:
        window = without_idle_sides(window)
    elif isinstance(q_offset, (Tensor, list, tuple)) or getattr(q_offset, "ndim", 0) > 0:
        offsets, window = within_range(as_integers("q_offset", q_offset, q.device), window)
        offsets = as_broadcast("q_offset", offsets, {"batch": batch * sequences}, exact_last=False)
        layout = layout._replace(q_offsets=offsets.view(batch, sequences))
    else:
        offset, window = within_range(as_int("q_offset", q_offset), window)

    probability, scale, dtype = as_dropout_p(dropout_p), None, q.dtype
    if softmax_scale is not None:
        q, k, v, scale = with_scale(q, k, v, softmax_scale, has_dropout=probability > 0)
    return_dmask = return_attn_probs and probability > 0
    if return_dmask:  # the two bounds are its size
        pages = 1 if layout.block_table is None else layout.block_table.shape[2]
        max_seqlen_q = _attainable(max_seqlen_q, q.shape[1])
        max_seqlen_k = _attainable(max_seqlen_k, pages * k.shape[1])

    options = Options(
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        q_offset=offset,
        window_left=window[0],
        window_right=window[1],
        scale=scale,
        softcap=as_softcap(softcap, q.dtype),
        dropout_p=probability,
        deterministic=as_bool("deterministic", deterministic),
        backend=this_thread.settings.backend,
    )
    problem = Problem(
        (Inputs(q=q, k=k, v=v, mask=mask, slopes=slopes),),
        layout,
        options,
        return_dmask=return_dmask,
        heads_first=heads_first,
        result_layout="like_inputs" if heads_first else "contiguous",
    )
    if score_mod is not None or mask_mod is not None:
        problem = with_program(problem, recording_of(score_mod, mask_mod, q))
    return Request(problem, dtype, sink_logits, return_lse, return_attn_probs)


def _shapes(**tensors: Tensor) -> str:
    return " and ".join(f"{name} of shape {tuple(t.shape)}" for name, t in tensors.items())


def _with_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Check dtypes and devices, and cast under autocast as SDPA does."""
    device = q.device
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dtype not in _DTYPES:
            raise TypeError(
                f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}"
            )
        if tensor.device != device:
            raise ValueError(f"{name} must be on q's device, {device}, got {tensor.device}")
    if is_autocasting(device_type(q)):
        q, k, v = (x.to(attention_dtype(x)) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    return q, k, v


def _checked_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Check what dense and packed input share."""
    q, k, v = _with_one_dtype(q, k, v)
    *_, heads, dim = q.shape
    *k_sizes, k_dim = k.shape
    *v_sizes, v_dim = v.shape
    kv_heads = k_sizes[-1]
    if not are_assured_equal(k_sizes, v_sizes):
        raise ValueError(f"k and v may differ only in head dim, got {_shapes(k=k, v=v)}")
    if not is_assured((dim == k_dim) & (dim != 0) & (v_dim != 0)):
        raise ValueError(
            f"q and k must have one head dim, and none may be 0, got {_shapes(q=q, k=k, v=v)}"
        )
    if not (is_assured(kv_heads != 0) and is_assured(heads % kv_heads == 0)):
        raise ValueError(f"the heads of k must divide the heads of q, got {kv_heads} and {heads}")
    return q, k, v


def _as_offsets(name: str, value: object, device: torch.device) -> Tensor:
    offsets = as_integers(name, value, device, dtype=None)
    if offsets.dim() != 1 or not is_assured(offsets.shape[0] != 0):
        raise ValueError(f"{name} must have shape (batch + 1,), got {tuple(offsets.shape)}")
    return savable(as_int32(offsets)).unsqueeze(0)


def as_max_seqlen(name: str, value: object, tokens: int) -> int:
    if isinstance(value, Tensor) and not is_readable(value):
        # Any upper bound serves. torch.jit.trace would keep this call's token count.
        return LONGEST if is_jit_tracing() else tokens
    longest = as_int(name, value)
    if isinstance(longest, torch.SymInt):
        return longest
    if longest < 0:
        raise ValueError(f"{name} must not be negative, got {longest}")
    return min(longest, LONGEST)


def _attainable(max_seqlen: int, tokens: int) -> int:
    return tokens if type(max_seqlen) is int and max_seqlen == LONGEST else max_seqlen


def _as_mask(mask: object, q: Tensor, k: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype not in MASK_DTYPES:
        raise TypeError(f"attn_mask must be a bool or floating tensor, got {describe(mask)}")
    if mask.device != q.device:
        raise ValueError(f"attn_mask must be on q's device, {q.device}, got {mask.device}")
    axes = {"batch": q.shape[0], "heads": q.shape[2], "q": q.shape[1], "k": k.shape[1]}
    as_broadcast("attn_mask", mask, axes, exact_last=False)
    return savable(mask)[(None,) * (4 - mask.dim())]


def _with_segments(layout: Layout, q_ids: object, kv_ids: object, q: Tensor, k: Tensor) -> Layout:
    if q_ids is None:
        raise ValueError("kv_segment_ids needs q_segment_ids too, got None")
    if kv_ids is None and not is_assured(q.shape[1] == k.shape[1]):
        raise ValueError(
            f"kv_segment_ids is needed for {q.shape[1]} queries and {k.shape[1]} keys, got None"
        )

    def checked(name: str, ids: object, length: int) -> Tensor:
        axes = {"batch": q.shape[0], "length": length}
        return as_broadcast(name, savable(as_integers(name, ids, q.device)), axes)

    q_segments = kv_segments = checked("q_segment_ids", q_ids, q.shape[1])
    if kv_ids is not None:
        kv_segments = checked("kv_segment_ids", kv_ids, k.shape[1])
    return layout._replace(q_segments=q_segments, kv_segments=kv_segments)
