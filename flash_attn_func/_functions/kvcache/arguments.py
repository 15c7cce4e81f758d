"""Validation of the arguments of `flash_attn_with_kvcache`, before anything is written."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._distributed.detection import is_dtensor
from ..._interface.arguments import DENSE_AXES
from ..._interface.band import without_idle_sides
from ..._interface.scalars import as_bool, as_int, as_window
from ..._interface.scale import as_scale, as_softcap, underflows
from ..._interface.tensors import as_broadcast, as_floats, as_integers, check_rank
from ..._ops.value_checks import checked_indices
from ..._problem import UNBOUNDED, accumulation_dtype, is_autocasting
from ..._torch_internals.tracers import is_tracing
from ..rotation import check_tables


@dataclass
class Step:
    """A validated call. The index tensors are int64, and their values are in range."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None
    v: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    slopes: Tensor | None  # (batch, heads)
    softmax_scale: float | Tensor | None  # a tensor only while tracing
    window: tuple[int, int]
    softcap: float
    interleaved: bool
    capacity: int = 0  # slots for each sequence
    lengths: int | Tensor = 0  # slots in use before the call
    cache_rows: Tensor | None = None
    leftpad: Tensor | None = None
    block_table: Tensor | None = None  # 0 for the pages that are not in use

    @property
    def scale(self) -> float:
        """The scale as a kernel would see it."""
        if self.softmax_scale is None:
            return self.q.shape[-1] ** -0.5
        scale = float(self.softmax_scale)
        return 0.0 if underflows(scale, self.q.dtype) else scale

    @property
    def new_tokens(self) -> int:
        return 0 if self.k is None else self.k.shape[1]

    @property
    def queries_advance(self) -> bool:
        """Whether the rotary embedding gives each query a position of its own."""
        return self.window != (UNBOUNDED, UNBOUNDED)

    def cache_index(self, sequences: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Where these slots of these sequences lie along a cache's first two axes."""
        if self.block_table is not None:
            page_size = self.k_cache.shape[1]
            return self.block_table[sequences, slots // page_size], slots % page_size
        return sequences if self.cache_rows is None else self.cache_rows[sequences], slots

    def lengths_as_tensor(self, dtype: torch.dtype = torch.int64) -> Tensor:
        if isinstance(self.lengths, Tensor):
            lengths = self.lengths.to(dtype)
            # Under torch.jit.trace, a size is a 0-d tensor on the CPU.
            return lengths if lengths.dim() else lengths.to(self.q.device).expand(self.q.shape[0])
        return torch.full(self.q.shape[:1], self.lengths, dtype=dtype, device=self.q.device)


def checked_step(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    *,
    cos: Tensor | None,
    sin: Tensor | None,
    cache_seqlens: object,
    cache_batch_idx: object,
    cache_leftpad: object,
    block_table: object,
    softmax_scale: float | Tensor | None,
    causal: object,
    window_size: object,
    softcap: object,
    interleaved: object,
    slopes: Tensor | None,
) -> Step:
    q, k, v = _checked_tensors(q, k_cache, v_cache, k, v)
    if k is not None and cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens to say where they go, got None")
    if cos is not None or sin is not None:
        check_tables(("rotary_cos", "rotary_sin"), cos, sin, q)  # type: ignore[arg-type]
        if k is None:
            raise ValueError("rotary_cos and rotary_sin need new keys to rotate, got k=None")
    batch, _, heads, _ = q.shape
    if slopes is not None:
        slopes = as_floats("alibi_slopes", slopes, q.device, accumulation_dtype(q.dtype))
        slopes = as_broadcast("alibi_slopes", slopes, {"batch": batch, "heads": heads})
    if softmax_scale is not None and not (isinstance(softmax_scale, Tensor) and is_tracing()):
        softmax_scale = as_scale("softmax_scale", softmax_scale, q.dtype)
    step = Step(
        q, k_cache, v_cache, k, v, cos, sin, slopes,
        softmax_scale=softmax_scale,
        window=without_idle_sides(as_window(window_size, causal)),
        softcap=as_softcap(softcap, q.dtype),
        interleaved=as_bool("rotary_interleaved", interleaved),
    )  # fmt: skip
    return _with_indices(step, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)


def _checked_tensors(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Under autocast, q, k and v take the cache's dtype."""
    given: dict[str, Any] = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    if k is not None or v is not None:
        given["k"], given["v"] = k, v
    for name, tensor in given.items():
        check_rank(name, tensor, DENSE_AXES)
        if not torch.compiler.is_dynamo_compiling() and is_dtensor(tensor):
            raise TypeError(f"{name} must be each rank's part, from to_local(), got a DTensor")
    dtype, kind = k_cache.dtype, q.device.type
    if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(f"k_cache must be float16, bfloat16, float32 or float64, got {dtype}")
    for name, tensor in given.items():
        if tensor.device != q.device:
            raise ValueError(f"{name} must be on q's device, {q.device}, got {tensor.device}")
        if tensor.dtype != dtype and not (
            name != "v_cache" and tensor.is_floating_point() and is_autocasting(kind)
        ):
            raise TypeError(f"{name} must have the dtype of k_cache, {dtype}, got {tensor.dtype}")

    (batch, _, heads, dim), (rows, slots, kv_heads, _) = q.shape, k_cache.shape
    v_dim, new = v_cache.shape[3], 0 if k is None else k.shape[1]
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"the heads of k_cache must divide those of q, got {kv_heads} and {heads}")
    if dim == 0 or v_dim == 0:
        raise ValueError(f"q and v_cache must have head dims above 0, got {dim} and {v_dim}")
    shapes = {
        "k_cache": (rows, slots, kv_heads, dim),
        "v_cache": (rows, slots, kv_heads, v_dim),
        "k": (batch, new, kv_heads, dim),
        "v": (batch, new, kv_heads, v_dim),
    }
    for name, shape in shapes.items():
        if name in given and given[name].shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(given[name].shape)}")
    if k is None or v is None:
        return q.to(dtype), None, None
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _per_sequence(name: str, value: object, q: Tensor, stop: int, what: str = "") -> Tensor:
    integers = as_integers(name, value, q.device)
    integers = as_broadcast(name, integers, {"batch": q.shape[0]}, exact_last=False)
    return checked_indices(integers, stop, name + what)


def _with_indices(step: Step, lengths: Any, cache_rows: Any, leftpad: Any, table: Any) -> Step:
    q, (rows, capacity) = step.q, step.k_cache.shape[:2]
    batch = q.shape[0]
    if table is not None:
        table = as_integers("block_table", table, q.device)
        if table.dim() != 2 or table.shape[0] != batch:
            raise ValueError(
                f"block_table must have shape ({batch}, pages), got {tuple(table.shape)}"
            )
        if cache_rows is not None:
            raise ValueError("cache_batch_idx cannot be combined with block_table")
        capacity = capacity * table.shape[1]
    elif cache_rows is not None:
        cache_rows = _per_sequence("cache_batch_idx", cache_rows, q, rows)
    elif rows < batch:
        raise ValueError(f"k_cache must have a row for each of {batch} sequences, got {rows}")

    lengths = capacity if lengths is None else _checked_lengths(step, lengths, capacity)
    step.capacity, step.lengths, step.cache_rows = capacity, lengths, cache_rows
    if leftpad is not None:
        leftpad = _per_sequence("cache_leftpad", leftpad, q, capacity + 1)
        used = checked_indices(lengths - leftpad, capacity + 1, "cache_seqlens - cache_leftpad")
        step.leftpad = lengths - used  # so that a compiler keeps the check
    if table is not None:
        first_slots = torch.arange(table.shape[1], device=q.device) * step.k_cache.shape[1]
        in_use = first_slots < (step.lengths_as_tensor() + step.new_tokens)[:, None]
        step.block_table = checked_indices(table * in_use, rows, "block_table")
    return step


def _checked_lengths(step: Step, lengths: Any, capacity: int) -> int | Tensor:
    """Leave room for the new tokens in the cache, and for every position in the rotary tables."""
    room, limit = capacity - step.new_tokens, "the cache"
    if step.cos is not None:
        positions = max(step.new_tokens, step.q.shape[1] if step.queries_advance else 1)
        if step.cos.shape[0] - positions < room:
            room, limit = step.cos.shape[0] - positions, "rotary_cos"
    what = f", for the new tokens to fit {limit},"
    if not isinstance(lengths, (int, torch.SymInt)):
        return _per_sequence("cache_seqlens", lengths, step.q, room + 1, what)
    lengths = as_int("cache_seqlens", lengths)
    if not 0 <= lengths <= room:
        raise ValueError(
            f"cache_seqlens{what} must be at least 0 and below {room + 1}, got {lengths}"
        )
    return lengths
