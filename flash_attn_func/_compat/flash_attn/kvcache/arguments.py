"""Validation of the arguments of `flash_attn_with_kvcache`, before anything is written."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._distributed.detection import any_dtensor, is_dtensor
from ...._interface.arguments import DENSE_AXES, PACKED_AXES, as_max_seqlen
from ...._interface.band import without_idle_sides
from ...._interface.scalars import LONGEST, as_bool, as_int, as_window
from ...._interface.scale import as_scale, as_softcap
from ...._interface.tensors import FP8, as_broadcast, as_floats, as_integers, as_sinks, check_rank
from ...._problem import UNBOUNDED, accumulation_dtype, is_autocasting
from ...._torch_internals import has_values, transforms_active
from ...._torch_internals.onnx_export import with_live_sizes
from ...._torch_internals.sizes import is_known
from ...._torch_internals.tracers import is_tracing
from ...._tracing.indices import checked_indices
from ..repacking import as_offsets, as_per_sequence, checked_lengths, per_sequence
from ..rotation import check_tables

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


class HopperArguments(NamedTuple):
    """What FlashAttention-3's function adds to a step. It also takes fp8."""

    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None
    cu_seqlens_k_new: Tensor | None
    rotary_seqlens: Tensor | None
    chunk: int


class Packing(NamedTuple):
    """How sequences share the one batch row of a packed tensor."""

    lengths: Tensor  # (batch,)
    longest: int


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
    sinks: Tensor | None  # (heads,)
    softmax_scale: float | Tensor | None  # a tensor only while tracing
    window: tuple[int, int]
    softcap: float
    interleaved: bool
    splits: int  # how many ways a kernel should split the keys; 0 lets it choose
    batch: int  # the sequences
    new_tokens: int  # in each batch row of k
    is_traced: bool
    capacity: int = 0  # slots for each sequence
    longest: int = 0  # a bound on the slots in use after the call, found without waiting
    lengths: int | Tensor = 0  # slots in use before the call
    cache_rows: Tensor | None = None
    leftpad: Tensor | None = None
    block_table: Tensor | None = None  # 0 for the pages that are not in use
    packed_q: Packing | None = None
    packed_new: Packing | None = None  # of k and v
    rotary_starts: Tensor | None = None  # the first rotary positions, where they are not `lengths`
    chunk: int = 0  # a query sees only the keys in its own chunk of this many positions

    @property
    def added(self) -> int | Tensor:
        """How many slots each sequence gains."""
        return self.new_tokens if self.packed_new is None else self.packed_new.lengths

    @property
    def queries_advance(self) -> bool:
        """Whether the rotary embedding gives each query a position of its own."""
        return self.window != (UNBOUNDED, UNBOUNDED) or self.chunk > 0

    @property
    def rotates_by_slots(self) -> bool:
        """Whether the check of `lengths` also keeps every rotary position within the tables."""
        return self.rotary_starts is None and self.packed_q is None and self.packed_new is None

    def changed(self, **changes: Any) -> Step:
        """`dataclasses.replace`, which Dynamo 2.6 cannot trace."""
        return Step(**{**{name: getattr(self, name) for name in _FIELDS}, **changes})

    def slots_of(self, cache: Tensor, first: int, count: int) -> Tensor:
        """A view of the same slots of each sequence, where sequence b is in row b."""
        if self.is_traced or cache.shape[0] != self.batch:
            return cache[: self.batch, first : first + count]
        return cache.narrow(1, first, count)  # which takes half the time

    def cache_index(self, sequences: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Where these slots of these sequences lie along a cache's first two axes."""
        if self.block_table is not None:
            page_size = self.k_cache.shape[1]
            return self.block_table[sequences, slots // page_size], slots % page_size
        return sequences if self.cache_rows is None else self.cache_rows[sequences], slots

    def lengths_as_tensor(self) -> Tensor:
        lengths = self.lengths
        if not isinstance(lengths, Tensor):
            return torch.full((self.batch,), lengths, dtype=torch.int64, device=self.q.device)
        # Under torch.jit.trace, a size is a 0-d tensor on the CPU.
        return lengths if lengths.dim() else lengths.to(self.q.device).expand(self.batch)


_FIELDS = tuple(field.name for field in fields(Step))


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
    sinks: Tensor | None,
    num_splits: int = 0,
    hopper: HopperArguments | None = None,
) -> Step:
    is_traced = is_tracing()
    if is_traced:
        q, k_cache, v_cache = map(with_live_sizes, (q, k_cache, v_cache))
    packed_q = packed_new = None
    if hopper is not None and hopper.cu_seqlens_q is not None:
        q = _one_row("q", q)
        packed_q = _packed_queries(q, hopper.cu_seqlens_q, hopper.max_seqlen_q)
    if hopper is not None and hopper.cu_seqlens_k_new is not None and k is not None:
        k, v = _one_row("k", k), _one_row("v", v)
        packed_new = _packed_new_keys(k, hopper.cu_seqlens_k_new)
    q, k, v = _checked_tensors(q, k_cache, v_cache, k, v, takes_fp8=hopper is not None)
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
    if sinks is not None:
        sinks = as_sinks("sinks", sinks, q)
    if softmax_scale is not None and not (isinstance(softmax_scale, Tensor) and is_traced):
        softmax_scale = as_scale("softmax_scale", softmax_scale, q.dtype)
    step = Step(
        q, k_cache, v_cache, k, v, cos, sin, slopes, sinks,
        softmax_scale=softmax_scale,
        window=without_idle_sides(as_window(window_size, causal)),
        softcap=as_softcap(softcap, q.dtype),
        interleaved=as_bool("rotary_interleaved", interleaved), splits=num_splits,
        batch=batch if packed_q is None else packed_q.lengths.shape[0],
        new_tokens=0 if k is None else k.shape[1], is_traced=is_traced,
        packed_q=packed_q, packed_new=packed_new, chunk=0 if hopper is None else hopper.chunk,
    )  # fmt: skip
    if k is not None:
        name, given = ("k", k) if packed_new is None else ("cu_seqlens_k_new", packed_new.lengths)
        if given.shape[0] != step.batch:
            raise ValueError(f"{name} must have {step.batch} sequences, got {given.shape[0]}")
    if hopper is not None and hopper.rotary_seqlens is not None and cos is not None:
        step.rotary_starts = _per_sequence("rotary_seqlens", hopper.rotary_seqlens, step, LONGEST)
    table_name = "block_table" if hopper is None else "page_table"
    return _with_indices(
        step, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, table_name
    )


def _one_row(name: str, packed: Any) -> Tensor:
    check_rank(name, packed, PACKED_AXES)
    return packed.unsqueeze(0)


def _packed_queries(q: Tensor, cu_seqlens: object, max_seqlen: object) -> Packing:
    name, tokens = "cu_seqlens_q", q.shape[1]
    longest = as_max_seqlen("max_seqlen_q", max_seqlen, tokens)
    lengths = checked_lengths(name, as_offsets(name, cu_seqlens, q.device), tokens)
    rule = f"each length in {name}, given max_seqlen_q,"
    return Packing(checked_indices(lengths, longest + 1, rule), longest)


def _packed_new_keys(k: Tensor, cu_seqlens: object) -> Packing:
    name, tokens = "cu_seqlens_k_new", k.shape[1]
    offsets = as_offsets(name, cu_seqlens, k.device)
    spare = checked_indices(tokens - offsets[-1:], 1, f"the tokens of k less the last of {name}")
    return Packing(checked_lengths(name, offsets, tokens) + spare, tokens)


def _checked_tensors(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, takes_fp8: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Under autocast, q, k and v take the cache's dtype."""
    given: dict[str, Any] = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    if k is not None or v is not None:
        given["k"], given["v"] = k, v
    may_be_sharded = not torch.compiler.is_dynamo_compiling() and any_dtensor((*given.values(),))
    for name, tensor in given.items():
        check_rank(name, tensor, DENSE_AXES)
        if may_be_sharded and is_dtensor(tensor):
            raise TypeError(f"{name} must be each rank's part, from to_local(), got a DTensor")
    dtype, device = k_cache.dtype, q.device
    if dtype not in _DTYPES and not (takes_fp8 and dtype is FP8):
        raise TypeError(f"k_cache must be float16, bfloat16, float32 or float64, got {dtype}")
    for name, tensor in given.items():
        if tensor.device != device:
            raise ValueError(f"{name} must be on q's device, {device}, got {tensor.device}")
        if tensor.dtype != dtype:
            is_castable = name != "v_cache" and dtype is not FP8 and tensor.is_floating_point()
            if not (is_castable and is_autocasting(device.type)):
                raise TypeError(
                    f"{name} must have the dtype of k_cache, {dtype}, got {tensor.dtype}"
                )
            given[name] = tensor.to(dtype)

    (_, _, heads, dim), (rows, slots, kv_heads, _) = q.shape, k_cache.shape
    v_dim = v_cache.shape[3]
    if is_known(kv_heads == 0) or heads % kv_heads != 0:
        raise ValueError(f"the heads of k_cache must divide those of q, got {kv_heads} and {heads}")
    if is_known((dim == 0) | (v_dim == 0)):
        raise ValueError(f"q and v_cache must have head dims above 0, got {dim} and {v_dim}")
    shapes = {"k_cache": (rows, slots, kv_heads, dim), "v_cache": (rows, slots, kv_heads, v_dim)}
    if k is not None:
        batch, new, _, _ = k.shape
        shapes["k"], shapes["v"] = (batch, new, kv_heads, dim), (batch, new, kv_heads, v_dim)
    for name, shape in shapes.items():
        if given[name].shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(given[name].shape)}")
    return given["q"], given.get("k"), given.get("v")


def _per_sequence(name: str, value: object, step: Step, stop: int) -> Tensor:
    return per_sequence(name, value, step.batch, step.q.device, stop)


def _with_indices(
    step: Step, lengths: Any, cache_rows: Any, leftpad: Any, table: Any, table_name: str
) -> Step:
    q, batch, (rows, capacity, _, _) = step.q, step.batch, step.k_cache.shape
    if table is not None:
        table = as_integers(table_name, table, q.device)
        if table.dim() != 2 or (cache_rows is None and table.shape[0] != batch):
            axis = batch if cache_rows is None else "rows"
            raise ValueError(
                f"{table_name} must have shape ({axis}, pages), got {tuple(table.shape)}"
            )
        if cache_rows is not None:
            table = table[_per_sequence("cache_batch_idx", cache_rows, step, table.shape[0])]
            cache_rows = None
        capacity = capacity * table.shape[1]
    elif cache_rows is not None:
        cache_rows = _per_sequence("cache_batch_idx", cache_rows, step, rows)
    elif rows < batch:
        raise ValueError(f"k_cache must have a row for each of {batch} sequences, got {rows}")

    step.capacity, step.cache_rows = capacity, cache_rows
    lengths, step.longest = _checked_lengths(step, lengths)
    step.lengths = lengths
    if leftpad is not None:
        leftpad = _per_sequence("cache_leftpad", leftpad, step, capacity + 1)
        used = checked_indices(lengths - leftpad, capacity + 1, "cache_seqlens - cache_leftpad")
        step.leftpad = lengths - used  # so that a compiler keeps the check
    if table is not None:
        first_slots = torch.arange(table.shape[1], device=q.device) * step.k_cache.shape[1]
        in_use = first_slots < (step.lengths_as_tensor() + step.added)[:, None]
        step.block_table = checked_indices(table * in_use, rows, table_name)
    return step


def _checked_lengths(step: Step, lengths: Any) -> tuple[int | Tensor, int]:
    """`Step.lengths` and `Step.longest`. There must be room for the new tokens in the cache, and
    for every position in the rotary tables."""
    capacity, new = step.capacity, step.new_tokens
    if lengths is None:
        return capacity, capacity
    if step.packed_new is not None:
        ends = _per_sequence("cache_seqlens", lengths, step, capacity + 1) + step.added
        ends = checked_indices(ends, capacity + 1, "cache_seqlens plus the new tokens")
        return ends - step.added, max(_values_at_hand(step, ends), default=capacity)
    room, limit = capacity - new, "the cache"
    if step.cos is not None and step.rotates_by_slots:
        positions = max(new, step.q.shape[1] if step.queries_advance else 1)
        if step.cos.shape[0] - positions < room:
            room, limit = step.cos.shape[0] - positions, "rotary_cos"
    name = f"cache_seqlens, for the new tokens to fit {limit},"
    if isinstance(lengths, (int, torch.SymInt)):
        lengths = as_int("cache_seqlens", lengths)
        if not 0 <= lengths <= room:
            raise ValueError(f"{name} must be at least 0 and below {room + 1}, got {lengths}")
        return lengths, lengths + new
    lengths = as_per_sequence("cache_seqlens", lengths, step.batch, step.q.device)
    values = _values_at_hand(step, lengths)
    if not values:
        return checked_indices(lengths, room + 1, name), capacity
    if 0 <= min(values) == max(values) <= room:  # slices then serve, which cost less than indices
        return values[0], values[0] + new
    return checked_indices(lengths, room + 1, name), max(values) + new


def _values_at_hand(step: Step, lengths: Tensor) -> list[int]:
    """Empty if reading them would wait for a device, or hide them from a tracer or a transform."""
    if step.is_traced or not lengths.is_cpu or transforms_active() or not has_values(lengths):
        return []
    return lengths.tolist()
