"""The one definition of what a pass takes. Schemas, codecs and features follow from these fields.

Sizes: B batch rows, Sq and Sk lengths, H and Hk heads, N sequences in a batch row. Dense input has
N = 1. Packed input is a batch row that `cu_seqlens` cuts into N sequences.

Every tensor has the batch first. Each level of vmap puts one more batch axis in front of it, along
which an input other than q may have size 1 and is then shared by all samples. A back end sees those
axes only if it asks to.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress, repeat
from operator import is_not
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_type_hints

from torch import Tensor

UNBOUNDED = -1

# A floating tensor's role says how it is cut when a problem is.
Role = Literal["rows", "statistics", "keys", "scores", "sequences"]
Rows = Annotated[Tensor | None, "rows"]  # (B, Sq, H, any)
Statistics = Annotated[Tensor | None, "statistics"]  # (B, H, Sq), accumulation dtype
Keys = Annotated[Tensor | None, "keys"]  # (B, Sk, Hk, any)
# (Bm, H or 1, Sq or 1, Sk or 1). Bm divides B: batch row b reads row b // (B // Bm).
Scores = Annotated[Tensor | None, "scores"]
Sequences = Annotated[Tensor | None, "sequences"]  # (B, N, H), accumulation dtype


class Inputs(NamedTuple):
    """The differentiable inputs, or their tangents. None is absent or zero."""

    q: Rows = None
    k: Keys = None
    v: Keys = None
    mask: Scores = None  # bool, or additive
    slopes: Sequences = None
    # Any number of further inputs, under names that no field has. Each is (Bc, ...), and Bc divides
    # B as a mask's batch does. A program's tensors are here, under `captured_name`.
    captured: Mapping[str, Tensor] | None = None


class Outputs(NamedTuple):
    """The cotangents of the differentiable outputs. None is zero."""

    out: Rows = None
    lse: Statistics = None


class Saved(NamedTuple):
    """Results of earlier passes of the same problem. No derivative flows through them."""

    out: Rows = None
    lse: Statistics = None
    out_tangent: Rows = None  # offered to curvature when at hand, with lse_tangent
    lse_tangent: Statistics = None
    rng_state: Tensor | None = None  # (2,) int64, with Options.kernel_dropout


class Layout(NamedTuple):
    """The integer tensors, which have no derivative."""

    q_segments: Tensor | None = None  # (B, Sq) int64; dense only
    kv_segments: Tensor | None = None  # (B, Sk) int64; present when q_segments is
    q_offsets: Tensor | None = None  # (B, N) int64; overrides Options.q_offset
    cu_seqlens_q: Tensor | None = None  # (B, N + 1) int32; later tokens belong to no sequence
    cu_seqlens_k: Tensor | None = None
    seeds: Tensor | None = None  # (B,) int64, for dropout
    # (1, N, pages) int32; packed only. Keys are then pools, (blocks, page size, Hk, any), and key j
    # of sequence n is in block [n, j // page size]. Entries past a sequence's end may be anything.
    block_table: Tensor | None = None
    sequence_ids: Tensor | None = None  # (B, N) int64: the caller's b, if the program reads it


class Options(NamedTuple):
    """Query row i sees the keys from i + offset - window_left to i + offset + window_right.

    Saved programs hold these by position: a new one goes last, and no default may change.
    """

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
    # score_mod and mask_mod, as `read_program` reads them, and the numbers that they use.
    program: str | None = None
    program_floats: tuple[float, ...] = ()
    program_integers: tuple[int, ...] = ()
    cache_step: tuple[int, ...] = ()  # the fields of a CacheStep, if the pass is one
    # The name of a process group over whose ranks the tokens are spread, and the fields of a
    # `_ranks.schedule.Ring`. A mask and the positions then cover all the ranks' tokens.
    ring: str | None = None
    ring_fields: tuple[int, ...] = ()


class CacheStep(NamedTuple):
    """Promises that a pass has the form which KV-cache kernels take. It changes no result.

    Dense input with `q_offsets`: the keys that a row uses end at its last query, within k. Either
    `window_right` is 0, or `kv_segments` is 0 for those keys and -1 for the others.
    Paged input: the sequences share all queries equally, and all of the table's entries are valid.
    """

    splits: int  # how many ways a kernel should split the keys; 0 lets it choose
    has_own_keys: int  # 1 if each sequence is sure to have as many keys as queries, or more
    is_padded: int  # 1 if `kv_segments` may also hide a row's first keys


Group = TypeVar("Group", Inputs, Outputs, Saved, Layout)
Named = dict[str, Tensor]

ROLES: dict[str, Role] = {
    name: hint.__metadata__[0]
    for group in (Inputs, Outputs, Saved)
    for name, hint in get_type_hints(group, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
_FIXED_INPUTS = frozenset(Inputs._fields) - {"captured"}
_CAPTURED = "captured_"


def captured_name(position: int) -> str:
    return f"{_CAPTURED}{position}"


def captured_position(name: str) -> int | None:
    """The inverse of `captured_name`, or None for another input."""
    return int(name.removeprefix(_CAPTURED)) if name.startswith(_CAPTURED) else None


def may_share_rows(name: str) -> bool:
    """Whether the operand's batch may be any divisor of B."""
    return ROLES.get(name) == "scores" or captured_position(name) is not None


def named(group: Inputs | Outputs | Saved | Layout) -> Named:
    """The tensors that are present, captured ones among them."""
    pairs = zip(group._fields, group, strict=True)
    found: dict[str, Any] = dict(compress(pairs, map(is_not, group, repeat(None))))
    if "captured" in found:
        found.update(found.pop("captured"))
    return found


def grouped(kind: type[Group], tensors: Named) -> Group:
    """The inverse of `named`."""
    if kind is not Inputs or _FIXED_INPUTS.issuperset(tensors):
        return kind(**tensors)  # type: ignore[arg-type]
    fixed = {name: tensor for name, tensor in tensors.items() if name in _FIXED_INPUTS}
    captured = {name: tensor for name, tensor in tensors.items() if name not in fixed}
    return kind(**fixed, captured=captured)  # type: ignore[call-arg]
