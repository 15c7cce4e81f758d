"""Attention by the plain formula: the specification that every back end is tested against.

The six functions take the same arguments as the fused ones, in tidy form and unchecked. They
compute in the inputs' dtype and in quadratic memory. The keyword `dropout_mask` (True keeps) fixes
the dropout pattern. It is indexed like S_dmask, so `~S_dmask.signbit()` replays a fused call.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]
_SCALINGS = torch.mul, torch.div, Tensor.mul, Tensor.div, Tensor.__floordiv__


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    attn_mask: Tensor | None = None,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    *,
    dropout_mask: Tensor | None = None,
) -> Any:
    """The plain version of `flash_attn_func.flash_attn_func`.

    Example:
        >>> import flash_attn_func as fa
        >>> q, k, v = torch.randn(3, 2, 16, 4, 8, dtype=torch.float64)
        >>> out, _, dmask = fa.flash_attn_func(q, k, v, 0.2, return_attn_probs=True)
        >>> plain = fa.reference.flash_attn_func(q, k, v, 0.2, dropout_mask=~dmask.signbit())
        >>> torch.allclose(out, plain)
        True
    """
    (_, length_q, heads, dim), length_k = q.shape, k.shape[1]
    k, v = (x.repeat_interleave(heads // k.shape[2], dim=2) for x in (k, v))
    scale = dim**-0.5 if softmax_scale is None else softmax_scale
    scores = (q * scale).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if score_mod is not None:
        scores = _on_each_pair(score_mod, scores).to(q.dtype)

    offset = length_k - length_q if q_offset is None else q_offset
    if isinstance(offset, Tensor):
        offset = offset.reshape(-1, 1, 1, 1)
    positions = torch.arange(length_q, device=q.device)[:, None] + offset
    ahead = torch.arange(length_k, device=q.device) - positions
    if alibi_slopes is not None:
        scores = (scores - alibi_slopes[..., None, None] * ahead.abs()).to(q.dtype)

    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    if q_segment_ids is not None:
        q_ids = q_segment_ids[:, None, :, None]
        kv_ids = (q_segment_ids if kv_segment_ids is None else kv_segment_ids)[:, None, None, :]
        visible = visible & (q_ids == kv_ids) & (q_ids >= 0)
    if mask_mod is not None:
        visible = visible & _on_each_pair(lambda _, *where: mask_mod(*where), scores).bool()
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        scores = (scores + attn_mask).to(q.dtype)
        visible = visible & (attn_mask != -torch.inf)

    weights, lse = _softmax(scores.masked_fill(~visible, -torch.inf), sinks)
    keep = torch.ones_like(weights, dtype=torch.bool)
    if dropout_mask is not None:
        keep = dropout_mask[..., :length_q, :length_k]
    elif dropout_p:
        keep = torch.rand_like(weights, dtype=torch.float32) >= dropout_p
    kept = weights * keep / (1 - dropout_p) if dropout_p else weights
    out = (kept @ v.transpose(1, 2)).transpose(1, 2)
    if not return_attn_probs:
        return (out, lse) if return_lse else out
    dmask = _padded(torch.where(keep, weights, -weights), length_q, length_k)
    lse = lse.detach().masked_fill(lse == -torch.inf, torch.inf)
    return out, lse, dmask.detach() if dropout_p else q.new_empty(0)


class _AsOutsideVmap(TorchFunctionMode):
    """Python's `table[i]` may read a scalar tensor as a number, which vmap refuses. And vmap would
    round a number to a half type before it scales one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SCALINGS and len(args) == 2 and isinstance(args[1], (int, float)):
            if args[0].dtype in (torch.float16, torch.bfloat16):
                return func(args[0].float(), args[1], **(kwargs or {})).to(args[0].dtype)
        elif func is Tensor.__getitem__:
            table, key = args
            indices = key if isinstance(key, tuple) else (key,)
            if all(isinstance(index, (Tensor, int)) for index in indices):
                as_tensors = [i if isinstance(i, Tensor) else torch.tensor(i) for i in indices]
                return torch.ops.aten.index(table, as_tensors)
            return _beside_slices(table, indices)
        return func(*args, **(kwargs or {}))


def _beside_slices(table: Tensor, indices: tuple[Any, ...]) -> Tensor:
    """Such as `table[i, :2]`: the scalar tensors pick their axes, then the other indices apply."""
    axis, picks, others = 0, {}, []
    for index in indices:
        if isinstance(index, Tensor) and index.dim() == 0:
            picks[axis] = index
        else:
            others.append(index)
        if index is Ellipsis:
            axis += table.dim() - sum(x is not None and x is not Ellipsis for x in indices)
        elif index is not None:
            axis += 1
    if picks:
        in_front = table.movedim(tuple(picks), tuple(range(len(picks))))
        table = torch.ops.aten.index(in_front, list(picks.values()))
    return table[tuple(others)]


def _on_each_pair(function: Callable[..., Tensor], scores: Tensor) -> Tensor:
    """function(score, b, h, q_idx, kv_idx), on scalars. It must be valid at hidden pairs too."""
    if scores.numel() == 0:
        return scores

    def on_scalars(*arguments: Tensor) -> Tensor:
        with _AsOutsideVmap():
            result = function(*(x.clone() for x in arguments))
        return result if isinstance(result, Tensor) else torch.tensor(result, device=scores.device)

    axes = (torch.arange(size, device=scores.device) for size in scores.shape)
    arguments = scores, *torch.meshgrid(*axes, indexing="ij")
    return torch.vmap(on_scalars)(*(x.flatten() for x in arguments)).view(scores.shape)


def _padded(weights: Tensor, length_q: int, length_k: int) -> Tensor:
    """S_dmask's shape: both lengths rounded up to 128."""
    rows, columns = length_q + -length_q % 128, length_k + -length_k % 128
    if weights.numel() == 0:
        return weights.new_zeros(*weights.shape[:2], rows, columns)
    return F.pad(weights, (0, columns - weights.shape[3], 0, rows - weights.shape[2]))


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Softmax and logsumexp with a sink column; a row of -inf has zero derivatives."""
    column = scores.new_full((*scores.shape[:-1], 1), -torch.inf)
    if sinks is not None:
        column = sinks[:, None, None].to(scores.dtype).expand_as(column)
    logits = torch.cat([scores, column], dim=-1)
    peak = logits.detach().amax(-1, keepdim=True)
    empty = peak == -torch.inf
    peak = peak.masked_fill(empty, 0.0)
    numerators = (logits - peak).exp()
    total = numerators.sum(-1, keepdim=True) + empty
    lse = (total.log() + peak).masked_fill(empty, -torch.inf).squeeze(-1)
    return (numerators / total)[..., :-1], lse.to(torch.promote_types(lse.dtype, torch.float32))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    *,
    dropout_mask: Tensor | None = None,
) -> Any:
    """The plain version of `flash_attn_func.flash_attn_varlen_func`: a loop over sequences.

    Example:
        >>> x, cu = torch.randn(9, 4, 8), torch.tensor([0, 4, 9])
        >>> out = flash_attn_varlen_func(x, x, x, cu, cu, 5, 5, causal=True)
    """
    bounds_q, bounds_k = list(map(int, cu_seqlens_q)), list(map(int, cu_seqlens_k))
    sequences = len(bounds_q) - 1
    # Tokens past the last offset are one more sequence, which has no keys.
    spans_q, spans_k = pairwise([*bounds_q, q.shape[0]]), pairwise([*bounds_k, bounds_k[-1]])

    def of_sequence(option: Any, index: int, shared_dims: int) -> Any:
        if not isinstance(option, Tensor) or option.dim() <= shared_dims:
            return option
        return option[index : index + 1] if index < sequences else None

    def keys_of(x: Tensor, index: int, start: int, stop: int) -> Tensor:
        if block_table is None:
            return x[None, start:stop]
        return x[block_table[min(index, sequences - 1)]].flatten(0, 1)[None, : stop - start]

    def in_sequence(mod: Any, index: int) -> Any:
        """b is the fourth argument from the end."""
        return None if mod is None else lambda *x: mod(*x[:-4], x[-4] + index, *x[-3:])

    results = [
        flash_attn_func(
            q[None, start:stop],
            keys_of(k, index, *span_k),
            keys_of(v, index, *span_k),
            dropout_p,
            softmax_scale,
            causal,
            window_size,
            softcap,
            of_sequence(alibi_slopes, index, 1),
            return_attn_probs=return_attn_probs,
            q_offset=of_sequence(q_offset, index, 0),
            sinks=sinks,
            return_lse=not return_attn_probs,
            score_mod=in_sequence(score_mod, index),
            mask_mod=in_sequence(mask_mod, index),
            dropout_mask=of_sequence(dropout_mask, index, 0),
        )
        for index, ((start, stop), span_k) in enumerate(zip(spans_q, spans_k, strict=True))
    ]
    out = torch.cat([result[0][0] for result in results])
    lse = torch.cat([result[1][0] for result in results], dim=1)
    if not return_attn_probs:
        return (out, lse) if return_lse else out
    if not dropout_p:
        return out, lse, q.new_empty(0)
    dmasks = [_padded(dmask, max_seqlen_q, max_seqlen_k) for *_, dmask in results]
    return out, lse, torch.cat(dmasks)[:sequences]


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The plain version of `flash_attn_func.flash_attn_kvpacked_func`.

    Example:
        >>> out = flash_attn_kvpacked_func(torch.randn(2, 16, 4, 8), torch.randn(2, 64, 2, 1, 8))
    """
    k, v = kv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The plain version of `flash_attn_func.flash_attn_qkvpacked_func`.

    Example:
        >>> out = flash_attn_qkvpacked_func(torch.randn(2, 16, 3, 4, 8), causal=True)
    """
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The plain version of `flash_attn_func.flash_attn_varlen_kvpacked_func`.

    Example:
        >>> q, kv, cu = torch.randn(9, 4, 8), torch.randn(9, 2, 4, 8), torch.tensor([0, 4, 9])
        >>> out = flash_attn_varlen_kvpacked_func(q, kv, cu, cu, 5, 5)
    """
    k, v = kv.unbind(-3)
    if len(args) > 12:  # this signature has no block_table before its last options
        args = (*args[:12], None, *args[12:])
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """The plain version of `flash_attn_func.flash_attn_varlen_qkvpacked_func`.

    Example:
        >>> qkv, cu = torch.randn(9, 3, 4, 8), torch.tensor([0, 4, 9])
        >>> out = flash_attn_varlen_qkvpacked_func(qkv, cu, 5)
    """
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], *lengths, *args, **kwargs)
