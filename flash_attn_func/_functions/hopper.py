"""FlashAttention-3's options, each rewritten as a call of our own functions."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.paging import token_places
from .._interface.arguments import DENSE_AXES, PACKED_AXES
from .._interface.scalars import as_int, describe
from .._interface.tensors import as_broadcast, as_floats, check_rank
from .._torch_internals.onnx_export import count_reached
from .._torch_internals.tracers import is_readable
from .flash import flash_attn_func, flash_attn_varlen_func
from .kvcache.arguments import checked_step
from .repacking import as_offsets, chunk_offsets, keys_in_use, offsets_of, used_first

FP8 = torch.float8_e4m3fn


class Extras(NamedTuple):
    """The options that change the result, and that FlashAttention-2 lacks."""

    qv: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    attention_chunk: int

    @property
    def chunk(self) -> int:
        """0 for none."""
        chunk = self.attention_chunk
        return 0 if chunk is None else max(as_int("attention_chunk", chunk), 0)

    def given(self) -> list[str]:
        tensors = [name for name in self._fields[:-1] if getattr(self, name) is not None]
        return [*tensors, "attention_chunk"] if self.chunk else tensors


def attend_dense(q: Tensor, k: Tensor, v: Tensor, extras: Extras, **options: Any) -> Any:
    """The options are those of `flash_attn_func`."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, DENSE_AXES)
    q, k, v = _plain_operands(q, k, v, extras)
    if chunk := extras.chunk:
        length_q, length_k = q.shape[1], k.shape[1]
        # A query before the first key gets a negative id, and so sees none.
        positions = torch.arange(length_k - length_q, length_k, device=q.device)
        options["q_segment_ids"] = positions // chunk
        options["kv_segment_ids"] = torch.arange(length_k, device=q.device) // chunk
    return flash_attn_func(q, k, v, **options)


def attend_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    longest_q: int | None,
    longest_k: int | None,
    extras: Extras,
    **options: Any,
) -> Any:
    """A side without offsets is a padded batch. The options are those of `_attend_packed`."""
    if cu_k is None:
        (k, cu_k, longest_k), v = _end_to_end("k", k), _end_to_end("v", v)[0]
    if cu_q is not None:
        return _attend_packed(q, k, v, cu_q, cu_k, longest_q, longest_k, extras, **options)
    tokens, cu_q, longest_q = _end_to_end("q", q)
    if extras.qv is not None:
        extras = extras._replace(qv=_checked_qv(extras.qv, q, v).flatten(0, 1))
    result = _attend_packed(tokens, k, v, cu_q, cu_k, longest_q, longest_k, extras, **options)
    if isinstance(result, Tensor):
        return result.unflatten(0, q.shape[:2])
    out, lse = result
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


def _end_to_end(name: str, padded: Tensor) -> tuple[Tensor, Tensor, int]:
    check_rank(f"{name} without cu_seqlens", padded, DENSE_AXES)
    batch, length = padded.shape[:2]
    return padded.flatten(0, 1), torch.arange(batch + 1, device=padded.device) * length, length


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    longest_q: Any,
    longest_k: Any,
    extras: Extras,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    **options: Any,
) -> Any:
    """The other options are those of `flash_attn_varlen_func`."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, PACKED_AXES)
    if extras.given() or q.dtype is FP8:
        cu_q = as_offsets("cu_seqlens_q", cu_q, q.device)
        cu_k = as_offsets("cu_seqlens_k", cu_k, q.device)
        if cu_q.shape != cu_k.shape:
            raise ValueError(
                f"cu_seqlens_q and cu_seqlens_k must have one length, got {len(cu_q)} and "
                f"{len(cu_k)}"
            )
        q, k, v = _plain_operands(q, k, v, extras, cu_q, cu_k)
    order = None
    if seqused_q is not None:
        order, cu_q = used_first("q", q, cu_q, seqused_q)
        q = q[order]
    if seqused_k is not None or leftpad_k is not None:
        k, v, cu_k = keys_in_use(k, v, cu_k, seqused_k, leftpad_k)
    if chunk := extras.chunk:
        unknown = isinstance(longest_k, Tensor) and not is_readable(longest_k)
        bound = k.shape[0] if unknown else min(as_int("max_seqlen_k", longest_k), k.shape[0])
        cu_q, cu_k = chunk_offsets(cu_q, cu_k, bound, chunk)
        longest_k = min(bound, chunk)
    result = flash_attn_varlen_func(q, k, v, cu_q, cu_k, longest_q, longest_k, **options)
    if order is None:
        return result
    places = order.argsort()
    if isinstance(result, Tensor):
        return result[places]
    return result[0][places], result[1][:, places]


def attend_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_q: Tensor | None,
    longest_q: int | None,
    extras: Extras,
    *,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """(out, lse) over a cache that is only read. Its slots in use are gathered end to end."""
    check_rank("q", q, DENSE_AXES if cu_q is None else PACKED_AXES)
    batch = q.shape[0] if cu_q is None else as_offsets("cu_seqlens_q", cu_q, q.device).shape[0] - 1

    def sizes_only(name: str, x: Tensor) -> Tensor:  # the checks of a step know no fp8
        check_rank(name, x, DENSE_AXES)
        return x.new_empty((), dtype=torch.bfloat16).expand(x.shape) if x.dtype is FP8 else x

    step = checked_step(
        sizes_only("q", q.new_empty(batch, 0, *q.shape[-2:])),
        sizes_only("k_cache", k_cache), sizes_only("v_cache", v_cache), None, None,
        cos=None, sin=None, interleaved=False, slopes=None, cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, block_table=block_table,
        softmax_scale=None, causal=False, window_size=None, softcap=0.0,
    )  # fmt: skip
    table = step.block_table
    if table is None:  # each row of the cache is one page
        rows = torch.arange(batch, device=q.device) if step.cache_rows is None else step.cache_rows
        table = rows[:, None]
    cu_k = offsets_of(step.lengths_as_tensor())
    readable = cu_k.is_cpu and is_readable(cu_k)
    tokens = int(cu_k[-1]) if readable else batch * step.capacity
    places = token_places(table, cu_k, k_cache.shape[1], tokens)

    def in_use(cache: Tensor) -> Tensor:
        if cache.dtype is not FP8:
            return cache[places]
        # torch 2.6 cannot index fp8 on the CPU, and torch.jit.trace cannot view it as bytes.
        if torch.jit.is_tracing():
            return cache.bfloat16()[places].to(FP8)
        return cache.view(torch.uint8)[places].view(FP8)

    return attend_varlen(
        q, in_use(k_cache), in_use(v_cache), cu_q, cu_k, longest_q, step.capacity, extras,
        leftpad_k=step.leftpad, return_lse=True, **options,
    )  # fmt: skip


def _plain_operands(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    cu_q: Tensor | None = None,
    cu_k: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Operands that give the same scores and values without fp8 and qv."""
    qv = None if extras.qv is None else _checked_qv(extras.qv, q, v)
    if q.dtype is k.dtype is v.dtype is FP8:
        if qv is not None:
            raise NotImplementedError(f"qv cannot be combined with fp8, got {describe(qv)}")
        kv_heads = k.shape[-2]
        return (
            _descaled("q_descale", q, extras.q_descale, kv_heads, cu_q),
            _descaled("k_descale", k, extras.k_descale, kv_heads, cu_k),
            _descaled("v_descale", v, extras.v_descale, kv_heads, cu_k),
        )
    for name in extras.given():
        if name.endswith("_descale"):  # the kernel would ignore it, and its reference apply it
            raise ValueError(
                f"{name} needs q, k and v in {FP8}, got {q.dtype}, {k.dtype} and {v.dtype}"
            )
    if qv is None:
        return q, k, v
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"k and v may differ only in head dim, got {describe(k)} and {describe(v)}"
        )
    # q.k + qv.v is one product over both head dims, whose sum also sets the default scale.
    return torch.cat([q, qv], -1), torch.cat([k, v], -1), v


def _checked_qv(qv: object, q: Tensor, v: Tensor) -> Tensor:
    shape = (*q.shape[:-1], v.shape[-1])
    if not isinstance(qv, Tensor) or (qv.shape, qv.dtype) != (shape, q.dtype):
        raise ValueError(f"qv must be a {q.dtype} tensor of shape {shape}, got {describe(qv)}")
    return qv


def _descaled(
    name: str, x: Tensor, descale: Tensor | None, kv_heads: int, offsets: Tensor | None
) -> Tensor:
    """fp8 values times their (batch, kv_heads) factors, in the bfloat16 of the kernel's output."""
    if descale is None:
        return x.bfloat16()
    if kv_heads == 0 or x.shape[-2] % kv_heads:
        raise ValueError(
            f"the heads of k must divide the heads of q, got {kv_heads} and {x.shape[-2]}"
        )
    batch = x.shape[0] if offsets is None else offsets.shape[0] - 1
    factors = as_floats(name, descale, x.device, torch.float32)
    factors = as_broadcast(name, factors, {"batch": batch, "kv_heads": kv_heads}, exact_last=False)
    factors = factors.repeat_interleave(x.shape[-2] // kv_heads, 1).unsqueeze(-1)
    if offsets is None:
        return (x.float() * factors.unsqueeze(1)).bfloat16()
    tokens = torch.arange(x.shape[0], device=x.device)
    sequence = count_reached(offsets[1:-1], tokens)
    return (x.float() * factors[sequence]).bfloat16()
