"""One description of a pass of attention, shared by every layer."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress, repeat
from operator import is_not
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .operands import (
    ROLES,
    Group,
    Inputs,
    Layout,
    Named,
    Options,
    Outputs,
    Saved,
    grouped,
    named,
)

Pass = Literal["forward", "backward", "tangent", "curvature", "higher"]
ResultLayout = Literal["contiguous", "like_inputs", "kv", "qkv"]
TensorMap = Callable[[Tensor], Tensor]
# Tensor.new_zeros or Tensor.new_empty, which take a third of the time that torch.empty does.
Allocate = Callable[..., Tensor]
# "out" and "lse", then "rng_state" and "dmask" if asked for; or gradients, by their input's name.
Results = Named

AUXILIARY = ("rng_state", "dmask")


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


class Provenance(NamedTuple):
    """Where the batch rows of a piece came from, for a program to see the caller's coordinates."""

    rows: Tensor  # (B,), of the larger problem, whose captured tensors the piece keeps whole
    batch: int  # that problem's B
    first_positions: Tensor | None  # (B, 2): each row's first q_idx and kv_idx, or None for 0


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

    All terms of an input have one shape, and so has its gradient.

    A pass also returns its `earlier_terms`, under the names that `term_name` gives. One that
    returns term 0 of (out, lse) needs none saved.
    """

    inputs: tuple[Inputs, ...]
    layout: Layout
    options: Options
    saved: Saved = Saved()
    cotangents: tuple[Outputs, ...] = ()
    needs: frozenset[str] = frozenset()  # the inputs whose gradients are wanted
    return_dmask: bool = False
    # For a piece of a larger problem, each batch row's first query and key there: (B, 2).
    origins: Tensor | None = None
    provenance: Provenance | None = None
    # Rows and keys have their heads before their tokens, as in torch's SDPA. They are transposed
    # only beneath the Functions, where that costs far less. No operator or back end sees this.
    heads_first: bool = False
    # How an eager caller would have the results stored: see result_layouts.py. "kv" and "qkv" stack
    # those gradients before the heads. It is a wish, and a back end may return any strides.
    result_layout: ResultLayout = "contiguous"
    earlier_terms: tuple[int, ...] = ()  # of the result's jet, wanted besides the last
    # For a backward pass over only some keys of each softmax, the lse over all of them. Then
    # P = exp(S - whole_lse) and dS = P (dP + dlse): the caller has put -r(P dP) into dlse.
    whole_lse: Tensor | None = None

    @property
    def kind(self) -> Pass:
        return pass_kind(len(self.inputs), bool(self.cotangents))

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
    def batch_shape(self) -> torch.Size:
        """vmap's axes, outermost first, then B."""
        return self.q.shape[:-3]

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
        return self.k.shape[-3] - self.q.shape[-3] if offset is None else offset

    @property
    def result_names(self) -> tuple[str, ...]:
        names: tuple[str, ...] = tuple(sorted(self.needs)) if self.cotangents else ("out", "lse")
        if self.earlier_terms:
            return *names, *[term_name(name, s) for s in self.earlier_terms for name in names]
        if self.options.kernel_dropout and not self.cotangents and len(self.inputs) == 1:
            names += ("rng_state",)
        return (*names, "dmask") if self.return_dmask else names

    def tensors(self) -> list[Tensor]:
        """Every operand that is present."""
        fields: tuple[Any, ...] = sum(self.cotangents, self.layout + self.saved)
        for x in self.inputs:
            fields += x if x.captured is None else tuple(named(x).values())
        return list(compress(fields, map(is_not, fields, repeat(None))))

    def with_options(self, **changes: Any) -> Problem:
        return self._replace(options=self.options._replace(**changes))

    def with_inputs(self, **changes: Any) -> Problem:
        """Change the inputs of a forward or a backward pass."""
        (inputs,) = self.inputs
        return self._replace(inputs=(inputs._replace(**changes),))

    def map_tensors(
        self,
        *,
        rows: TensorMap,
        keys: TensorMap,
        scores: TensorMap = unchanged,
        sequences: TensorMap = unchanged,
    ) -> Problem:
        """Transform every floating tensor by its role. `rows` gets statistics as (B, Sq, H)."""
        by_role: dict[str | None, TensorMap] = {
            "rows": rows,
            "statistics": lambda tensor: rows(tensor.mT).mT,
            "keys": keys,
            "scores": scores,
            "sequences": sequences,
            None: unchanged,
        }

        def mapped(group: Group) -> Group:
            tensors = {name: by_role[ROLES.get(name)](t) for name, t in named(group).items()}
            return grouped(type(group), tensors)

        return self._replace(
            inputs=tuple(map(mapped, self.inputs)),
            cotangents=tuple(map(mapped, self.cotangents)),
            saved=mapped(self.saved),
        )

    def new_results(self, allocate: Allocate = Tensor.new_zeros) -> Results:
        """Contiguous tensors for this pass's differentiable results."""
        q = self.q
        if self.cotangents:
            inputs = named(self.inputs[0])
            results = {
                name: allocate(q, *inputs[name].shape, dtype=inputs[name].dtype)
                for name in sorted(self.needs)
            }
        else:
            *batch, length, heads, _ = q.shape
            # After its heads, a ring's lse has what rounding lost of each: see _ranks/push.py.
            statistics = heads if self.options.ring is None else 2 * heads
            results = {
                "out": allocate(q, *batch, length, heads, self.v.shape[-1]),
                "lse": allocate(q, *batch, statistics, length, dtype=accumulation_dtype(q.dtype)),
            }
        for term in self.earlier_terms:
            earlier = self._replace(earlier_terms=()).new_results(allocate)
            results.update({term_name(name, term): x for name, x in earlier.items()})
        return results

    def new_auxiliary(self, name: str, allocate: Allocate = Tensor.new_zeros) -> Tensor:
        """A tensor for "rng_state" or "dmask". The latter is empty unless it was asked for."""
        if name == "rng_state":
            return allocate(self.q, 2, dtype=torch.int64)
        return allocate(self.q, *(self.dmask_shape() if self.return_dmask else (0,)))

    def blank_results(self) -> Results:
        """The result when no query sees a key."""
        results = self.new_results()
        if self.kind == "forward":
            results["lse"].fill_(-torch.inf)
        elif not self.cotangents and 0 in self.earlier_terms:
            results[term_name("lse", 0)].fill_(-torch.inf)
        return results

    def dmask_shape(self) -> tuple[int, ...]:
        """(B, N, H, Sq, Sk), with both lengths rounded up to 128 as flash-attn does."""
        *batch, length_q, heads, _ = self.q.shape
        sequences, length_k = 1, self.k.shape[-3]
        if self.layout.cu_seqlens_q is not None:
            sequences = self.layout.cu_seqlens_q.shape[-1] - 1
            length_q, length_k = self.options.max_seqlen_q, self.options.max_seqlen_k
        return *batch, sequences, heads, round_up(length_q, 128), round_up(length_k, 128)


def term_name(name: str, term: int) -> str:
    """That of an earlier term of a result."""
    return f"{name}.{term}"


def pass_kind(terms: int, has_cotangents: bool) -> Pass:
    if terms == 1:
        return "backward" if has_cotangents else "forward"
    if terms == 2:
        return "curvature" if has_cotangents else "tangent"
    return "higher"


def device_type(tensor: Tensor) -> str:
    """`tensor.device.type`, which is slow."""
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


def is_autocasting(kind: str) -> bool:
    """torch raises for a kind of device that has no autocast, such as "meta"."""
    has_autocast = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return has_autocast and torch.is_autocast_enabled(kind)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def present(tensor: Tensor | None) -> Tensor:
    """Narrow the type of a tensor that the pass guarantees."""
    assert tensor is not None
    return tensor


def all_zero(*terms: Inputs | Outputs) -> bool:
    return not any(named(term) for term in terms)


def compact(tensor: Tensor, first_axis: int = 0) -> Tensor:
    """Undo `expand`, from `first_axis` on."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and axis >= first_axis and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor
