"""A stand-in for the `flash_attn_3._C` extension, from hopper/flash_api.cpp and its main loops."""

from functools import cache
from itertools import pairwise

import torch

from flash_attn_func._backends.vendor import devices

from .arithmetic import (
    heads_first,
    raw,
    require,
    require_aligned,
    require_grid,
    require_offsets,
    softmax_backward,
    softmax_forward,
    unwritten,
    with_atomics_noise,
)
from .flash_kernels import launches, paged_tokens

TILE = 128  # tokens that the tensor memory accelerator loads at once
left_out = set()  # parts of the build, such as "SOFTCAP"

_WINDOW = "float? softmax_scale=None, bool is_causal=False, "
_WINDOW += "int window_size_left=-1, int window_size_right=-1, float softcap=0.0"
_PACKING = "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, "
_PACKING += "int? max_seqlen_q=None, int? max_seqlen_k=None"
# The real schemas have more arguments between these, so all but the first are keywords here.
_SCHEMAS = (
    f"fwd(Tensor q, Tensor k, Tensor v, *, Tensor(o!)? out=None, {_PACKING}, "
    "Tensor? seqused_k=None, Tensor? page_table=None, Tensor? leftpad_k=None, "
    f"{_WINDOW}, int num_splits=0) -> (Tensor(o!), Tensor, Tensor, Tensor)",
    "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, *, "
    f"Tensor(a!)? dq=None, Tensor(b!)? dk=None, Tensor(c!)? dv=None, {_PACKING}, "
    f"{_WINDOW}, bool deterministic=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)


@cache
def register():
    """Under the real operators, if FlashAttention-3 has been imported."""
    library = torch.library.Library("flash_attn_3", "FRAGMENT")
    if not hasattr(torch.ops.flash_attn_3, "fwd"):
        for schema in _SCHEMAS:
            library.define(schema)
        library.impl("fwd", _fwd_on_meta, "Meta")
        library.impl("bwd", lambda dout, *_, **__: _scratch(dout, 5), "Meta")
    library.impl("fwd", lambda *args, **keywords: fwd(*args, **keywords), "CPU")
    library.impl("bwd", lambda *args, **keywords: bwd(*args, **keywords), "CPU")
    return library


def _scratch(like, count):
    return tuple(like.new_empty(0) for _ in range(count))


def _new_lse(q):
    return q.new_full((*q.shape[:-3], q.shape[-2], q.shape[-3]), torch.nan, dtype=torch.float32)


def _fwd_on_meta(q, k, v, *, out, **_):
    return out, _new_lse(q), *_scratch(q, 2)


def _scorer(
    q, k, v, longest_q, longest_k, *,
    softmax_scale, is_causal=False, window_size_left=-1, window_size_right=-1, softcap=0.0,
):  # fmt: skip
    """Checks a call. Returns a function to one sequence's scores and their derivative in q.k."""
    require(devices.capability(q.device)[0] in (8, 9), "no kernel image is available")
    require(q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2, "only supports fp16 and bf16")
    require(q.shape[-1] % 8 == 0 and q.shape[-1] <= 256, "head_size should be a multiple of 8")
    require(k.shape == v.shape and q.shape[-2] % k.shape[-2] == 0, "k and v have the wrong shape")
    left = -1 if window_size_left >= longest_k - 1 else window_size_left
    right = 0 if is_causal else -1 if window_size_right >= longest_q - 1 else window_size_right
    needed = {"LOCAL": left >= 0 or right > 0, "SOFTCAP": softcap, "FP16": q.dtype is torch.half}
    require(not any(needed.get(part) for part in left_out), "This build does not support it")

    def scores(q, k):
        x = heads_first(q, q.shape[2]) @ heads_first(k, q.shape[2]).mT
        scale = slope = softmax_scale
        if softcap > 0:
            x = torch.tanh(x * (softmax_scale / softcap))
            scale, slope = softcap, softmax_scale * (1 - x * x)
        keys = k.shape[1]
        ahead = torch.arange(keys) - torch.arange(keys - q.shape[1], keys)[:, None]
        hidden = (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
        return x.masked_fill(hidden, -torch.inf) * scale, slope

    return scores


def _require_loadable(**tensors):
    require_aligned(**tensors)
    for name, tensor in tensors.items():
        require(0 not in tensor.stride(), f"a TMA descriptor cannot have {name}'s stride of 0")


def _spans(offsets, longest):
    spans = [slice(*pair) for pair in pairwise(offsets.tolist())]
    require(all(0 <= s.stop - s.start <= longest for s in spans), "tokens would be left unwritten")
    return spans


def _overread(tokens, span):
    """(heads, dim): 0 times the tokens that share the sequence's last tile, which may be NaN."""
    return (0.0 * tokens[span.stop : span.stop + (span.start - span.stop) % TILE].float()).sum(0)


def _attend(scores, q, k, v):
    out, lse, _ = softmax_forward(scores(q, k)[0], v)
    return out, lse.masked_fill(lse.isnan(), -torch.inf)


def fwd(
    q, k, v, *, out=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None,
    max_seqlen_k=None, seqused_k=None, page_table=None, leftpad_k=None, num_splits=0, **options,
):  # fmt: skip
    launches.append("fa3_fwd")
    out, lse = unwritten(*q.shape, dtype=q.dtype) if out is None else out, _new_lse(q)
    require((out.shape, out.dtype) == (q.shape, q.dtype), "out does not fit")
    _require_loadable(q=q, k=k, v=v, out=out)
    if cu_seqlens_q is None:
        require_grid(len(q), q.shape[2])
        values, lse = _attend(_scorer(q, k, v, q.shape[1], k.shape[1], **options), q, k, v)
        return out.copy_(values), lse.contiguous(), *_scratch(q, 2)

    require("VARLEN" not in left_out, "This flash attention build does not support varlen")
    require_grid(len(cu_seqlens_q) - 1, q.shape[1])
    if page_table is None:
        require(seqused_k is leftpad_k is None, "not simulated")
        require_offsets(cu_seqlens_q, cu_seqlens_k)
        spans = _spans(cu_seqlens_k, max_seqlen_k)
        sequences = [(k[span], v[span], _overread(v, span)) for span in spans]
    else:
        require(cu_seqlens_k is None, "If cu_seqlens_k is passed in, page table is not supported")
        max_seqlen_k = page_table.shape[1] * k.shape[1]
        sequences = list(_paged_sequences(k, v, page_table, seqused_k, leftpad_k))
    scores, group = (
        _scorer(q, k, v, max_seqlen_q, max_seqlen_k, **options),
        q.shape[1] // k.shape[-2],
    )
    out.fill_(torch.nan)
    for rows, (keys, values, spill) in zip(
        _spans(cu_seqlens_q, max_seqlen_q), sequences, strict=True
    ):
        part, lse[:, rows] = (
            x[0] for x in _attend(scores, q[None, rows], keys[None], values[None])
        )
        out[rows] = part + spill.repeat_interleave(group, 0)
    return out, lse, *_scratch(q, 2)


def _paged_sequences(k, v, table, lengths, leftpad):
    require_offsets(lengths, *([] if leftpad is None else [leftpad]))
    require(leftpad is None or not leftpad.any(), "not simulated")
    require(len(table) == len(lengths), "page_table must have a row for each sequence")
    uses_tma = leftpad is None and k.shape[1] % TILE == 0
    for number, length in enumerate(lengths.tolist()):
        loaded = paged_tokens(v, table, number, length + (-length % TILE if uses_tma else 0))
        spill = _overread(loaded, slice(0, length))
        yield paged_tokens(k, table, number, length), loaded[:length], spill


def bwd(
    dout, q, k, v, out, lse, *, dq, dk, dv, cu_seqlens_q=None, cu_seqlens_k=None,
    max_seqlen_q=None, max_seqlen_k=None, deterministic=False, **options,
):  # fmt: skip
    """Ignores `deterministic`, as release 2.8.3 does."""
    launches.append("fa3_bwd")
    require("BACKWARD" not in left_out, "This flash attention build does not support backward")
    _require_loadable(dout=dout, q=q, k=k, v=v, out=out, dq=dq, dk=dk, dv=dv)
    for result, like in ((dout, q), (out, q), (dq, q), (dk, k), (dv, v)):
        require((result.shape, result.dtype) == (like.shape, like.dtype), "a tensor does not fit")
    lse = raw(lse, *q.shape[:-3], q.shape[-2], q.shape[-3])
    lse = lse.masked_fill(lse == -torch.inf, 0.0)
    longest = (q.shape[1], k.shape[1]) if cu_seqlens_q is None else (max_seqlen_q, max_seqlen_k)
    scores = _scorer(q, k, v, *longest, **options)

    def gradients(dout, q, k, v, out, lse):
        first, *rest = softmax_backward(*scores(q, k), dout, q, k, v, out, lse)
        return with_atomics_noise(first), *rest

    if cu_seqlens_q is None:
        require_grid(len(q), q.shape[2])
        dq[:], dk[:], dv[:] = gradients(dout, q, k, v, out, lse)
        return _scratch(q, 5)
    require_offsets(cu_seqlens_q, cu_seqlens_k)
    require_grid(len(cu_seqlens_q) - 1, q.shape[1])
    dq.fill_(torch.nan), dk.fill_(torch.nan), dv.fill_(torch.nan)
    group = q.shape[1] // k.shape[1]
    spans = _spans(cu_seqlens_q, max_seqlen_q), _spans(cu_seqlens_k, max_seqlen_k)
    for rows, keys in zip(*spans, strict=True):
        tensors = dout[rows], q[rows], k[keys], v[keys], out[rows], lse[:, rows]
        dq[rows], dk[keys], dv[keys] = (x[0] for x in gradients(*(x[None] for x in tensors)))
        dq[rows] += (_overread(k, keys) + _overread(v, keys)).repeat_interleave(group, 0)
        spill = (_overread(q, rows) + _overread(dout, rows)).unflatten(0, (-1, group)).sum(1)
        dk[keys] += spill
        dv[keys] += spill
    return _scratch(q, 5)
