"""Rotary position embeddings, as `flash_attn.layers.rotary`, in plain torch ops."""

from __future__ import annotations

import threading
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.flash_attn.fused_qkv import split_qkv
from .._compat.flash_attn.repacking import as_offsets, as_per_sequence, positions_from
from .._compat.flash_attn.rotation import (
    check_tables,
    is_mapped_or_differentiated,
    rotate,
    unless_constant,
)
from .._interface.arguments import DENSE_AXES, PACKED_AXES
from .._interface.scalars import LONGEST, as_bool, as_float, as_int, as_size, describe
from .._interface.tensors import check_rank, unpack
from .._problem import accumulation_dtype, present
from .._torch_internals import outside_transforms, transforms_active
from .._torch_internals.onnx_export import is_exporting_to_onnx, with_live_sizes
from .._torch_internals.tracers import is_jit_tracing
from .._tracing.indices import checked_indices

__all__ = [
    "RotaryEmbedding",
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

    It is made of plain torch operations, in float32 or wider: several launches where flash-attn has
    one, which `torch.compile` traces whole. A position past the tables is an error.
    `apply_rotary_emb_func` is another name for it.

    Args:
        x: (batch, seqlen, heads, headdim), or (total, heads, headdim) with `cu_seqlens`.
        cos: (positions, rotary_dim / 2).
        sin: As cos.
        interleaved: Pair feature 2i with 2i + 1, rather than i with i + rotary_dim / 2.
        inplace: Overwrite x. Autograd forbids that for a leaf or an output of `chunk`, `split` or
            `unbind`. The call then warns and returns a new tensor. If that is dropped and such an
            output is used in its place, the backward pass raises.
        seqlen_offsets: The position of each sequence's first token: an int, or (batch,).
        cu_seqlens: (batch + 1,) offsets. Tokens past the last one are left as they are.
        max_seqlen: Not needed.

    Example:
        >>> angles = torch.arange(16.0)[:, None] * 10000 ** -torch.linspace(0, 0.75, 4)
        >>> apply_rotary_emb(torch.randn(2, 16, 4, 8), angles.cos(), angles.sin()).shape
        torch.Size([2, 16, 4, 8])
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

    Example:
        >>> angles = torch.arange(16.0)[:, None] * 10000 ** -torch.linspace(0, 0.75, 4)
        >>> qkv = apply_rotary_emb_qkv_(torch.randn(2, 16, 3, 4, 8), angles.cos(), angles.sin())
    """
    q, k, v = split_qkv(qkv, num_heads_q)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = _rotated(q, cos, sin, interleaved, seqlen_offsets)
    k = _rotated(k, cos_k, sin_k, interleaved, seqlen_offsets)
    return _overwritten(qkv, torch.cat([q, k, v], 2).reshape(with_live_sizes(qkv).shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """`apply_rotary_emb` in place on the k of kv, (batch, seqlen, 2, heads, headdim).

    Example:
        >>> angles = torch.arange(16.0)[:, None] * 10000 ** -torch.linspace(0, 0.75, 4)
        >>> kv = apply_rotary_emb_kv_(torch.randn(2, 16, 2, 4, 8), angles.cos(), angles.sin())
    """
    k, v = unpack("kv", kv, DENSE_AXES)
    return _overwritten(kv, torch.stack([_rotated(k, cos, sin, interleaved, seqlen_offsets), v], 2))


class RotaryEmbedding(nn.Module):
    """Rotates q and k in place, and keeps its tables of cos and sin between calls.

    Subclasses of flash-attn's use the private names here too. The buffers `inv_freq` and `scale`
    may be replaced, learned or mapped. As in flash-attn, a constant one that was cast to a half
    type is computed afresh. So is one that was made on the meta device, until it is assigned.

    Args:
        dim: How many features of each head to rotate.
        base: Pair i turns by base ** (-2i / dim) for each position.
        interleaved: As in `apply_rotary_emb`.
        scale_base: The decay length of xPos, or None for no decay.
        device: That of the buffers.
        pos_idx_in_fp32: An option of flash-attn 2.7. It must be true.

    Example:
        >>> rotary = RotaryEmbedding(8)
        >>> qkv = rotary(torch.randn(2, 16, 3, 4, 8))
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.base = as_int("dim", dim), as_float("base", base)
        self.interleaved = as_bool("interleaved", interleaved)
        self.scale_base = None if scale_base is None else as_float("scale_base", scale_base)
        self.pos_idx_in_fp32 = as_bool("pos_idx_in_fp32", pos_idx_in_fp32)
        if self.dim < 0 or self.dim % 2:
            raise ValueError(f"dim must be even and not negative, got {dim}")
        if not self.pos_idx_in_fp32:
            raise NotImplementedError("pos_idx_in_fp32=False, which rounds positions, is not taken")
        self._made_on_meta: tuple[str, ...] = ()
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else self._compute_scale(device)
        self.register_buffer("scale", scale, persistent=False)
        # No checkpoint holds the buffers, so loading one into a meta module leaves them as garbage.
        self._made_on_meta = ("inv_freq", "scale") if self.inv_freq.is_meta else ()
        self._seq_len_cached, self._tables_serve_one_call = 0, False
        self._traced_length: Tensor | None = None
        self._table_sources: tuple[Tensor | None, Tensor | None] = None, None
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        # Loaders assign empty memory to a meta buffer. Any later assignment brings values.
        old = getattr(self, name, None)
        if persistent or (isinstance(old, Tensor) and not old.is_meta):
            self._made_on_meta = tuple(other for other in self._made_on_meta if other != name)
            self._table_sources = None, None
        super().register_buffer(name, tensor, persistent)

    def _apply(self, *args: Any, **kwargs: Any) -> RotaryEmbedding:
        """After `to_empty`, stale memory could pass for values that someone has filled in."""
        unset = [name for name, buffer in self.named_buffers(recurse=False) if buffer.is_meta]
        super()._apply(*args, **kwargs)
        for name in unset:
            getattr(self, name).zero_()
        return self

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return qkv, or (q, kv) if `kv` is given.

        Args:
            qkv: As in `apply_rotary_emb_qkv_`. With `kv` it is q, (batch, seqlen, heads, headdim).
            kv: (batch, seqlen, 2, kv_heads, headdim).
            seqlen_offset: The position of each sequence's first token: an int, or (batch,).
            max_seqlen: How many positions the tables must hold. A tensor offset needs it once.
            num_heads_q: For a qkv of four axes.
        """
        if not isinstance(qkv, Tensor) or qkv.dim() not in (4, 5):
            raise ValueError(f"qkv must be a tensor of 4 or 5 axes, got {describe(qkv)}")
        if max_seqlen is not None:
            positions = as_size("max_seqlen", max_seqlen)
        elif isinstance(seqlen_offset, (Tensor, list, tuple)) and not _is_size(seqlen_offset):
            positions = self._length_of_tables()
            if not positions:
                raise ValueError("a seqlen_offset for each sequence needs max_seqlen, got None")
        else:
            if not _is_size(seqlen_offset):
                seqlen_offset = as_int("seqlen_offset", seqlen_offset)
            longest = with_live_sizes(qkv).shape[1]
            if kv is not None:
                longest = _larger(longest, with_live_sizes(kv).shape[1])
            positions = longest + _larger(seqlen_offset, 0)
        self._update_cos_sin_cache(positions, device=qkv.device, dtype=qkv.dtype)
        cos_k, sin_k = cos, sin = present(self._cos_cached), present(self._sin_cached)
        if self.scale is not None:
            cos_k, sin_k = present(self._cos_k_cached), present(self._sin_k_cached)
        if self._tables_serve_one_call:  # they may hold a graph, or belong to a transform
            self._cos_cached = self._sin_cached = self._cos_k_cached = self._sin_k_cached = None
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        return (
            apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset),
        )

    def _pair_fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** self._pair_fractions(device)).reciprocal()

    def _compute_scale(self, device: torch.device | str | None) -> Tensor:
        return (self._pair_fractions(device) + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        device = self.inv_freq.device if device is None else device
        dtype = torch.float32 if dtype is None else dtype
        kept, (kept_inv_freq, kept_scale) = self._cos_cached, self._table_sources
        fits = kept is not None and (kept.device, kept.dtype) == (device, dtype)
        is_current = kept_inv_freq is self.inv_freq and kept_scale is self.scale
        varies = _varies(self.inv_freq) or _varies(self.scale)
        if fits and isinstance(seqlen, Tensor) and is_exporting_to_onnx():
            # A traced length: the graph must build its own tables, to serve longer input.
            seqlen = _larger(seqlen, self._length_of_tables())
        elif fits and is_current and not varies and seqlen <= self._seq_len_cached:
            return None
        elif fits or self._tables_serve_one_call:  # later offsets and xPos's centre rest on it
            seqlen = _larger(seqlen, self._length_of_tables())
        compiling = torch.compiler.is_compiling()
        # A compiler cannot tell which tensors a transform has wrapped.
        self._tables_serve_one_call = varies or (compiling and transforms_active())
        self._table_sources = (
            (None, None) if self._tables_serve_one_call else (self.inv_freq, self.scale)
        )
        if compiling or varies:
            return self._build_tables(seqlen, device, dtype)
        with outside_transforms(), torch.inference_mode(False):  # the tables outlive both
            return self._build_tables(seqlen, device, dtype)

    def _buffer_or(self, name: str, afresh: Tensor) -> Tensor:
        buffer: Tensor = getattr(self, name)
        is_garbage = name in self._made_on_meta
        if _varies(buffer) or (buffer.dtype.itemsize >= 4 and not is_garbage):
            return buffer.to(afresh.device)
        if is_garbage or torch.compiler.is_compiling():
            return unless_constant(buffer, afresh, name if is_garbage else None)
        return afresh

    def _build_tables(self, seqlen: int, device: torch.device, dtype: torch.dtype) -> None:
        frequencies = self._buffer_or("inv_freq", self._compute_inv_freq(device))
        positions = torch.arange(seqlen, device=device, dtype=accumulation_dtype(dtype))[:, None]
        angles = positions * frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            scale = self._buffer_or("scale", self._compute_scale(device))
            decay = scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (
                (cos / decay).to(dtype),
                (sin / decay).to(dtype),
            )
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._traced_length = seqlen if isinstance(seqlen, Tensor) else None
        self._seq_len_cached = seqlen if self._traced_length is None else int(seqlen)

    def _length_of_tables(self) -> Any:
        """Later calls in one torch.jit.trace must follow the size that built them."""
        if is_jit_tracing() and self._traced_length is not None:
            return self._traced_length
        return self._seq_len_cached


def _is_size(value: object) -> bool:
    """Under torch.jit.trace, a size is a tensor with no axes."""
    return is_jit_tracing() and isinstance(value, Tensor) and value.dim() == 0


def _larger(first: Any, second: Any) -> Any:
    """Of two sizes. With `max`, a trace would keep the example's choice."""
    if isinstance(first, Tensor):
        return first.clamp(min=second)
    return second.clamp(min=first) if isinstance(second, Tensor) else max(first, second)


def _varies(source: Tensor | None) -> bool:
    """Whether it is learned, or mapped over an ensemble. A frozen parameter may be an average."""
    if source is None:
        return False
    if isinstance(source, nn.Parameter) or source.requires_grad:
        return True
    return not torch.compiler.is_compiling() and is_mapped_or_differentiated(source)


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
    x, interleaved = with_live_sizes(x), as_bool("interleaved", interleaved)
    if will_overwrite and torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        x = x.clone()  # their gradients need it
    if cu_seqlens is not None:
        bounds = as_offsets("cu_seqlens", cu_seqlens, x.device)
        starts = _per_sequence(offsets, bounds.shape[0] - 1, x)
        rows, in_sequence = positions_from(starts, bounds, x.shape[0])
        rows = checked_indices(rows, cos.shape[0], _POSITIONS)
        rotated = rotate(x, cos[rows], sin[rows], interleaved)
        return torch.where(in_sequence[:, None, None], rotated, x)
    batch, length = x.shape[:2]
    if isinstance(offsets, int):
        if not 0 <= offsets <= cos.shape[0] - length:
            raise ValueError(
                f"cos and sin have {cos.shape[0]} rows, which do not cover {length} positions "
                f"from seqlen_offsets={offsets}"
            )
        span: slice | Tensor = slice(offsets, offsets + length)
        if is_jit_tracing():  # which drops that check; a slice cut to one row would broadcast
            span = torch.arange(length, device=x.device) + offsets
        return rotate(x, cos[span], sin[span], interleaved)
    rows = _per_sequence(offsets, batch, x)[:, None] + torch.arange(length, device=x.device)
    rows = checked_indices(rows, cos.shape[0], _POSITIONS)
    return rotate(x, cos[rows], sin[rows], interleaved)


def _per_sequence(offsets: int | Tensor, batch: int, x: Tensor) -> Tensor:
    if isinstance(offsets, int):
        if abs(offsets) > LONGEST:
            raise ValueError(f"seqlen_offsets must be a row of cos and sin, got {offsets}")
        return torch.full((batch,), offsets, device=x.device)
    return as_per_sequence("seqlen_offsets", offsets, batch, x.device).long()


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
        if x.grad_fn is not None and values.requires_grad:
            _refuse_use_without(x, values)
        return values


def _refuse_use_without(x: Tensor, rotated: Tensor) -> None:
    """A gradient that reaches x but not its rotation shows that the caller counted on the write."""
    reached = threading.Event()

    def check(gradient: Tensor | None) -> None:
        if gradient is not None and not reached.is_set():
            raise RuntimeError(
                "the rotary embedding could not overwrite its input, which the model then used "
                "unrotated: use the tensor that it returns, or pass it a clone to overwrite"
            )

    rotated.register_hook(lambda _: reached.set())
    x.register_hook(check)
