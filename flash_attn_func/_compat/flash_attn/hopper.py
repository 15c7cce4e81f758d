"""FlashAttention-3's options, each rewritten as a call of our own functions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._api.flash import flash_attn_func, flash_attn_varlen_func
from ..._interface.arguments import DENSE_AXES, PACKED_AXES, PAGED_AXES, as_max_seqlen
from ..._interface.scalars import LONGEST, as_int, describe
from ..._interface.tensors import FP8, as_broadcast, as_floats, as_integers, check_rank
from ..._problem import is_autocasting
from ..._torch_internals.onnx_export import count_reached, lengths_of, with_live_sizes
from .kvcache.appending import append_and_attend
from .kvcache.arguments import Step
from .kvcache.attention import attend_to_cache, with_fewest_slots
from .repacking import (
    as_batch,
    as_offsets,
    at_most,
    checked_lengths,
    chunk_of,
    cut_into_chunks,
    keys_in_use,
    offsets_of,
    per_sequence,
    used_first,
)

_DESCALES = "q_descale", "k_descale", "v_descale"


@dataclass
class Extras:
    """The options that change the result, and that FlashAttention-2 lacks."""

    qv: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    attention_chunk: int = 0

    @property
    def chunk(self) -> int:
        """0 for none."""
        chunk = self.attention_chunk
        return 0 if chunk is None else min(max(as_int("attention_chunk", chunk), 0), LONGEST)

    @property
    def any_given(self) -> bool:
        tensors = self.qv, self.q_descale, self.k_descale, self.v_descale
        return self.chunk > 0 or any(tensor is not None for tensor in tensors)


def attend_dense(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, shift: int = 0, **options: Any
) -> Any:
    """`shift` moves the diagonal to the right. The options are those of `flash_attn_func`."""
    q, k, v = with_live_sizes(q), with_live_sizes(k), with_live_sizes(v)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, DENSE_AXES)
    q, k, v = _plain_operands(q, k, v, extras)
    if chunk := extras.chunk:
        length_q, length_k = q.shape[1], k.shape[1]
        # A query before the first key gets a negative id, and so sees none.
        positions = torch.arange(length_k - length_q, length_k, device=q.device)
        options["q_segment_ids"] = chunk_of(positions, chunk)
        options["kv_segment_ids"] = torch.arange(length_k, device=q.device) // chunk
    if shift:
        options["q_offset"] = k.shape[1] - q.shape[1] + shift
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
    page_table: Tensor | None = None,
    **options: Any,
) -> Any:
    """A side without offsets is a padded batch. Paged keys need no offsets, and allow no extra but
    qv. The options are those of `_attend_packed`."""
    q, k, v = with_live_sizes(q), with_live_sizes(k), with_live_sizes(v)
    if page_table is not None:
        cu_k, capacity = _paged_offsets(k, page_table, options.pop("seqused_k"))
        longest_k, options["block_table"] = capacity if longest_k is None else longest_k, page_table
    elif cu_k is None:
        (k, cu_k, longest_k), v = _end_to_end("k", k), _end_to_end("v", v)[0]
    if cu_q is not None:
        return _attend_packed(q, k, v, cu_q, cu_k, longest_q, longest_k, extras, **options)
    tokens, cu_q, longest_q = _end_to_end("q", q)
    if extras.qv is not None:
        extras.qv = _checked_qv(extras.qv, q, v).flatten(0, 1)
    results = _attend_packed(tokens, k, v, cu_q, cu_k, longest_q, longest_k, extras, **options)
    if isinstance(results, Tensor):
        return results.reshape(*q.shape[:3], v.shape[-1])
    out, lse = as_batch(*results, *q.shape[:2])
    return out, lse.contiguous()


def _paged_offsets(k: Tensor, page_table: object, seqused_k: object) -> tuple[Tensor, int]:
    """Also how many keys a sequence has room for, which is its length by default."""
    check_rank("k with a table of pages", k, PAGED_AXES)
    table = as_integers("the table of pages", page_table, k.device, dtype=None)
    check_rank("the table of pages", table, ("batch", "pages"))
    batch, capacity = table.shape[0], table.shape[1] * k.shape[1]
    if seqused_k is None:
        return torch.arange(batch + 1, device=k.device) * capacity, capacity
    return offsets_of(per_sequence("seqused_k", seqused_k, batch, k.device, capacity + 1)), capacity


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
    shift: int = 0,
    **options: Any,
) -> Any:
    """The other options are those of `flash_attn_varlen_func`."""
    check_rank("q", q, PACKED_AXES)
    for name, tensor in (("k", k), ("v", v)):
        check_rank(name, tensor, PAGED_AXES if "block_table" in options else PACKED_AXES)
    if extras.any_given or shift or q.dtype is FP8:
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
    if seqused_k is not None:
        k, v, cu_k = keys_in_use(k, v, cu_k, seqused_k)
    if chunk := extras.chunk:
        queries, keys = q.shape[0], k.shape[0]
        lengths_q = checked_lengths("cu_seqlens_q", cu_q, queries)
        lengths_k = checked_lengths("cu_seqlens_k", cu_k, keys)
        chunks = cut_into_chunks(lengths_q, lengths_k, chunk, queries + keys, every_key=True)
        cu_q, cu_k = chunks.query_offsets, offsets_of(chunks.key_counts)
        longest_q = at_most(as_max_seqlen("max_seqlen_q", longest_q, queries), chunk)
        longest_k = at_most(as_max_seqlen("max_seqlen_k", longest_k, keys), chunk)
    if shift:
        options["q_offset"] = lengths_of(cu_k) - lengths_of(cu_q) + shift
    result = flash_attn_varlen_func(q, k, v, cu_q, cu_k, longest_q, longest_k, **options)
    if order is None:
        return result
    places = order.argsort()
    if isinstance(result, Tensor):
        return result[places]
    return result[0][places], result[1][:, places]


def attend_cache(step: Step, extras: Extras) -> tuple[Tensor, Tensor]:
    """(out, lse) of a step. No kernel takes fp8 or qv, so those cost one copy of the cache."""
    q = step.q if step.packed_q is None else step.q[0]
    qv = _checked_extras(q, step.k_cache, step.v_cache, extras)
    if qv is not None:
        return append_and_attend(step, lambda q, step: _attend_with_qv(q, step, qv))
    if q.dtype is not FP8:
        return append_and_attend(step)
    offsets = None if step.packed_q is None else offsets_of(step.packed_q.lengths)
    of_q, of_k, of_v = (
        _factors(name, extras, q, step.k_cache.shape[2], offsets) for name in _DESCALES
    )

    def attend(q: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        # Sequences that share a page differ in their factors, so the cache cannot take those.
        step = with_fewest_slots(step)
        step = step.changed(k_cache=step.k_cache.bfloat16(), v_cache=step.v_cache.bfloat16())
        out, lse = attend_to_cache(_scaled(q, of_q, of_k), step)
        return _scaled(out, of_v), lse

    return append_and_attend(step, attend)


def _attend_with_qv(q: Tensor, step: Step, qv: Tensor) -> tuple[Tensor, Tensor]:
    step = with_fewest_slots(step)
    keys = torch.cat([step.k_cache, step.v_cache], -1)
    qv = qv if step.packed_q is None else qv[None]
    return attend_to_cache(torch.cat([q, qv], -1), step.changed(k_cache=keys))


def _plain_operands(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    cu_q: Tensor | None = None,
    cu_k: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Operands that give the same scores and values without fp8 and qv."""
    qv = _checked_extras(q, k, v, extras)
    if q.dtype is k.dtype is v.dtype is FP8:
        kv_heads = k.shape[-2]
        return (
            _scaled(q, _factors("q_descale", extras, q, kv_heads, cu_q)),
            _scaled(k, _factors("k_descale", extras, k, kv_heads, cu_k)),
            _scaled(v, _factors("v_descale", extras, v, kv_heads, cu_k)),
        )
    if qv is None:
        return q, k, v
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"k and v may differ only in head dim, got {describe(k)} and {describe(v)}"
        )
    # q.k + qv.v is one product over both head dims, whose sum also sets the default scale.
    return torch.cat([q, qv], -1), torch.cat([k, v], -1), v


def _checked_extras(q: Tensor, k: Tensor, v: Tensor, extras: Extras) -> Tensor | None:
    """Refuse what does not suit the dtype, and return qv."""
    qv = None if extras.qv is None else _checked_qv(extras.qv, q, v)
    if q.dtype is k.dtype is v.dtype is FP8:
        if qv is not None:
            raise NotImplementedError(f"qv cannot be combined with fp8, got {describe(qv)}")
        return None
    for name in _DESCALES:
        if getattr(extras, name) is not None:  # the kernel would ignore it, and its reference not
            raise ValueError(
                f"{name} needs q, k and v in {FP8}, got {q.dtype}, {k.dtype} and {v.dtype}"
            )
    return qv


def _checked_qv(qv: object, q: Tensor, v: Tensor) -> Tensor:
    shape = (*q.shape[:-1], v.shape[-1])
    if isinstance(qv, Tensor) and qv.dtype != q.dtype and is_autocasting(q.device.type):
        qv = qv.to(q.dtype) if qv.is_floating_point() else qv
    if not isinstance(qv, Tensor) or (qv.shape, qv.dtype) != (shape, q.dtype):
        raise ValueError(f"qv must be a {q.dtype} tensor of shape {shape}, got {describe(qv)}")
    if qv.device != q.device:
        raise ValueError(f"qv must be on q's device, {q.device}, got {qv.device}")
    return qv


def _factors(
    name: str, extras: Extras, x: Tensor, kv_heads: int, offsets: Tensor | None
) -> Tensor | None:
    """The (batch, kv_heads) factors of that name, spread to broadcast against x."""
    descale = getattr(extras, name)
    if descale is None:
        return None
    if kv_heads == 0 or x.shape[-2] % kv_heads:
        raise ValueError(
            f"the heads of k must divide the heads of q, got {kv_heads} and {x.shape[-2]}"
        )
    batch = x.shape[0] if offsets is None else offsets.shape[0] - 1
    factors = as_floats(name, descale, x.device, torch.float32)
    factors = as_broadcast(name, factors, {"batch": batch, "kv_heads": kv_heads}, exact_last=False)
    factors = factors.repeat_interleave(x.shape[-2] // kv_heads, 1).unsqueeze(-1)
    if offsets is None:
        return factors.unsqueeze(1)
    return factors[count_reached(offsets[1:-1], torch.arange(x.shape[0], device=x.device))]


def _scaled(x: Tensor, *factors: Tensor | None) -> Tensor:
    """The product, rounded once to the bfloat16 of the kernel's output."""
    for factor in factors:
        x = x if factor is None else x.float() * factor
    return x.bfloat16()
