"""One description of a pass of attention, shared by every layer.

Sizes: B batch rows, Sq and Sk lengths, H and Hk heads, N sequences in a batch row. Dense input has
N = 1. Packed input is a batch row that `cu_seqlens` cuts into N sequences. Every tensor has the
batch first, which is what lets vmap fold its axis into it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Pass = Literal["forward", "backward", "tangent", "curvature", "higher"]
Tensors = tuple[Tensor | None, ...]
TensorMap = Callable[[Tensor], Tensor]

UNBOUNDED = -1


class Inputs(NamedTuple):
    """The differentiable inputs, or their tangents or gradients. None is absent or zero."""

    q: Tensor | None = None  # (B, Sq, H, D)
    k: Tensor | None = None  # (B, Sk, Hk, D)
    v: Tensor | None = None  # (B, Sk, Hk, Dv)
    # Bool or float (Bm, H or 1, Sq or 1, Sk or 1). Bm divides B: row b reads mask[b // (B // Bm)].
    mask: Tensor | None = None
    slopes: Tensor | None = None  # (B, N, H), accumulation dtype


class Outputs(NamedTuple):
    """The differentiable outputs, or their tangents or cotangents. None is absent or zero."""

    out: Tensor | None = None  # (B, Sq, H, Dv)
    lse: Tensor | None = None  # (B, H, Sq), accumulation dtype, natural log, -inf without a key


class Layout(NamedTuple):
    """The integer tensors, which have no derivative."""

    q_segments: Tensor | None = None  # (B, Sq) int64; dense only
    kv_segments: Tensor | None = None  # (B, Sk) int64; present when q_segments is
    q_offsets: Tensor | None = None  # (B, N) int64; overrides Options.q_offset
    cu_seqlens_q: Tensor | None = None  # (B, N + 1) int32; later tokens belong to no sequence
    cu_seqlens_k: Tensor | None = None
    seeds: Tensor | None = None  # (B,) int64, for dropout


class Saved(NamedTuple):
    """Results of earlier passes. They are caches: no derivative flows through them."""

    out: Tensor | None = None
    lse: Tensor | None = None
    out_tangent: Tensor | None = None  # offered to curvature when at hand, with lse_tangent
    lse_tangent: Tensor | None = None
    rng_state: Tensor | None = None  # (2,) int64, with Options.kernel_dropout


class Options(NamedTuple):
    """Query row i sees the keys from i + offset - window_left to i + offset + window_right."""

    max_seqlen_q: int = 0  # packed only
    max_seqlen_k: int = 0
    q_offset: int | None = None  # None is Sk - Sq, per sequence
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED  # 0 is causal
    scale: float | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0
    kernel_dropout: bool = False  # `backend` draws the mask itself, and only it can replay that
    deterministic: bool = False
    backend: str | None = None


class Problem(NamedTuple):
    """One pass. `inputs` and `cotangents` are jets: polynomials in e_0 .. e_(n-1), with e_i^2 = 0.

    Term s multiplies the e_i whose bit is set in s, so term 0 is the value and term 1 a tangent.
    The result is the last term of (out, lse), or of the input gradients if there are cotangents:

        pass       inputs    cotangents   result
        forward    (x,)      ()           F(x)
        backward   (x,)      (g,)         J'g
        tangent    (x, u)    ()           J u
        curvature  (x, u)    (g, tg)      H_g u + J'tg
        higher     4, 8, .. terms
    """

    inputs: tuple[Inputs, ...]
    layout: Layout
    options: Options
    saved: Saved = Saved()
    cotangents: tuple[Outputs, ...] = ()
    needs: tuple[bool, ...] = ()  # which gradients are wanted, in the order of Inputs
    return_dmask: bool = False
    # For a piece of a larger problem, each batch row's first query and key there: (B, 2).
    origins: Tensor | None = None

    @property
    def kind(self) -> Pass:
        terms = len(self.inputs)
        if terms == 1:
            return "backward" if self.cotangents else "forward"
        if terms == 2:
            return "curvature" if self.cotangents else "tangent"
        return "higher"

    @property
    def q(self) -> Tensor:
        return self.inputs[0].q  # type: ignore[return-value]

    @property
    def k(self) -> Tensor:
        return self.inputs[0].k  # type: ignore[return-value]

    @property
    def v(self) -> Tensor:
        return self.inputs[0].v  # type: ignore[return-value]

    @property
    def mask(self) -> Tensor | None:
        return self.inputs[0].mask

    @property
    def slopes(self) -> Tensor | None:
        return self.inputs[0].slopes

    @property
    def packed(self) -> bool:
        return self.layout.cu_seqlens_q is not None

    @property
    def scale(self) -> float:
        scale = self.options.scale
        return self.q.shape[-1] ** -0.5 if scale is None else scale

    @property
    def offset(self) -> int:
        """The key index of query row 0, for dense input without `q_offsets`."""
        offset = self.options.q_offset
        return self.k.shape[1] - self.q.shape[1] if offset is None else offset

    def with_options(self, **changes: object) -> Problem:
        return self._replace(options=self.options._replace(**changes))  # type: ignore[arg-type]

    def map_tensors(
        self, *, rows: TensorMap, keys: TensorMap, mask: TensorMap, slopes: TensorMap
    ) -> Problem:
        """Transform every floating tensor by its role. `rows` gets lse as (B, Sq, H)."""

        def stats(lse: Tensor) -> Tensor:
            return rows(lse.mT).mT

        def each(tensors: Tensors, *functions: TensorMap) -> list[Tensor | None]:
            return [None if t is None else f(t) for t, f in zip(tensors, functions, strict=True)]

        return self._replace(
            inputs=tuple(Inputs(*each(x, rows, keys, keys, mask, slopes)) for x in self.inputs),
            cotangents=tuple(Outputs(*each(g, rows, stats)) for g in self.cotangents),
            saved=Saved(*each(self.saved, rows, stats, rows, stats, unchanged)),
        )

    def new_results(self, allocate: Callable[..., Tensor] = torch.zeros) -> Tensors:
        """Contiguous tensors for this pass's result; None for a gradient that is not wanted."""
        device = self.q.device
        if self.cotangents:
            return tuple(
                allocate(x.shape, dtype=x.dtype, device=device) if need and x is not None else None
                for x, need in zip(self.inputs[0], self.needs, strict=True)
            )
        batch, length, heads, _ = self.q.shape
        dtype = self.q.dtype
        return (
            allocate((batch, length, heads, self.v.shape[-1]), dtype=dtype, device=device),
            allocate((batch, heads, length), dtype=accumulation_dtype(dtype), device=device),
        )

    def blank_results(self) -> Tensors:
        """The result when no query sees a key."""
        results = self.new_results()
        if self.kind == "forward":
            present(results[1]).fill_(-torch.inf)
        return results

    def dmask_shape(self) -> tuple[int, ...]:
        """(B, N, H, Sq, Sk), with both lengths rounded up to 128 as flash-attn does."""
        batch, length_q, heads, _ = self.q.shape
        sequences, length_k = 1, self.k.shape[1]
        if self.layout.cu_seqlens_q is not None:
            sequences = self.layout.cu_seqlens_q.shape[1] - 1
            length_q, length_k = self.options.max_seqlen_q, self.options.max_seqlen_k
        return batch, sequences, heads, round_up(length_q, 128), round_up(length_k, 128)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


def present(tensor: Tensor | None) -> Tensor:
    """Narrow the type of a tensor that the pass guarantees."""
    assert tensor is not None
    return tensor


def all_zero(*terms: Tensors) -> bool:
    return all(tensor is None for term in terms for tensor in term)
