"""The named groups in which the kernels take their arguments.

A field's annotation says how launch.py compiles it. No size, stride or address decides a binary.

    tl.int32, tl.int64, tl.float32   a number of that width
    tl.constexpr                     a constant, with a binary for each value
    tl.tensor                        a tensor or None, with a binary for each dtype
    Aligned                          likewise, and its address is a multiple of 16 bytes

A program owns one tile of queries, or of keys, and visits tiles of the other side.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import triton.language as tl

Aligned: TypeAlias = Any
Arguments: TypeAlias = dict[str, Any]  # of one launch, by the kernel's names for them

VECTOR = 8  # elements
FAR = 2**60  # offsets are clamped to this, so that adding a window cannot overflow
PLAN_HEADER = 2  # the counts of interior and of edge tiles


class Operand(NamedTuple):
    """A (batch, tokens, heads, dim) tensor whose rows are whole vectors. Strides count vectors."""

    tensor: Aligned = None
    batch_stride: tl.int64 = 0
    token_stride: tl.int32 = 0
    head_stride: tl.int64 = 0


class Dim(NamedTuple):
    SIZE: tl.constexpr  # a head dim, padded to whole vectors
    WIDTH: tl.constexpr  # of the tiles that hold it


class Mask(NamedTuple):
    """The mask or its tangent. Its rows are whole vectors, and strides count vectors."""

    tensor: Aligned = None
    batch_stride: tl.int64 = 0
    head_stride: tl.int64 = 0
    row_stride: tl.int64 = 0
    sharing: tl.int32 = 1  # how many batch rows read each of its own
    HAS_KEYS: tl.constexpr = False  # rather than one value for each query


class Tokens(NamedTuple):
    """How many tokens a batch row has on each side, and where its packed sequences start."""

    own: tl.int32
    other: tl.int32
    sequences: tl.int32
    own_offsets: tl.tensor
    other_offsets: tl.tensor


class Pairs(NamedTuple):
    """Which pairs of tokens attend, mask_mod aside."""

    tokens: Tokens
    q_offsets: tl.tensor
    q_offset: tl.int64
    ends_aligned: tl.int32  # if so, the diagonal joins the last query to the last key
    before: tl.int64  # the window on each side of the diagonal
    after: tl.int64
    own_segments: tl.tensor
    other_segments: tl.tensor
    mask: Mask
    FLOAT_MASK: tl.constexpr
    BY_KEY: tl.constexpr  # whether the own side is the keys


class Plan(NamedTuple):
    """What kernels/survey.py found, for each (batch, head) row that it told apart."""

    entries: Aligned = None  # the live tiles of the other side, for each own tile
    seen: Aligned = None  # a flag for each token that takes part
    sharing: tl.int32 = 1  # how many batch rows have one plan
    heads: tl.int32 = 1


class Tiling(NamedTuple):
    """A launch has a program for each of `tiles` and `heads` in each batch row."""

    tiles: tl.int32
    heads: tl.int32
    plan: Plan
    OWN: tl.constexpr  # tokens in the tile that a program owns
    OTHER: tl.constexpr  # tokens in each tile that it visits


class Scoring(NamedTuple):
    """How products become scores. kernels/scores.py has the formulas."""

    scale: tl.float32
    softcap: tl.float32
    slopes: tl.tensor  # (sequences, heads)
    heads: tl.int32
    CAPPED: tl.constexpr
    COARSE_TANH: tl.constexpr
    ANY_SIZE: tl.constexpr
    PRECISION: tl.constexpr  # of every matrix product


class BiasTangent(NamedTuple):
    mask: Mask = Mask()
    slopes: tl.tensor = None


class Dropout(NamedTuple):
    query_hashes: Aligned = None
    key_hashes: Aligned = None
    threshold: tl.int32 = 0
    keep_scale: tl.float32 = 1.0


class Pages(NamedTuple):
    """With a `table`, keys and values lie in pools of pages."""

    table: tl.tensor = None
    per_sequence: tl.int32 = 1
    size: tl.int32 = 1


class Captured(NamedTuple):
    """What a program's hooks read, in the order in which hooks.py numbered it."""

    tensors: tuple[tl.tensor, ...] | None = None
    integers: tuple[tl.int64, ...] | None = None


class Program(NamedTuple):
    """score_mod and mask_mod, as the device functions that kernels/mods.py describes."""

    captured: Captured = Captured()
    mask_mod: tl.constexpr = None
    score_mod: tl.constexpr = None
    faulty_pairs: tl.constexpr = None
    tangent: tl.constexpr = None
    pullback: tl.constexpr = None
    curvature: tl.constexpr = None


class Softmax(NamedTuple):
    """The lse in two parts, as `weights` reads it, and the heads whose saved lse is of no use."""

    peak: Aligned = None
    log2_total: Aligned = None
    suspects: tl.tensor = None


class Check(NamedTuple):
    """What makes a saved lse suspect. kernels/suspects.py says more."""

    limit: tl.float32 = 0.0
    witness: tl.tensor = None  # one number; unless it is finite, every lse is suspect
    has_witness: tl.int32 = 0  # else another tensor is in its place, so that one binary serves


class Search(NamedTuple):
    """For the suspects among the heads of a saved lse."""

    lse: tl.tensor = None
    found: Softmax = Softmax()
    check: Check = Check()
    heeds_mark: tl.int32 = 0  # if so, an lse of TF32 scores is suspect


class Retry(NamedTuple):
    """What one launch of kernels/fused_tangent.py leaves for the next, for each query."""

    suspects: tl.tensor
    peak: tl.tensor
    limit: tl.float32  # of an lse that is no suspect
    resumes: tl.int32 = 0  # if so, the launch starts from `peak` and t_lse


class Deltas(NamedTuple):
    """The terms of a pullback that have one value for each query."""

    t_lse: tl.tensor  # None when the scores stand still
    delta: Aligned
    t_delta: Aligned
    dlse: tl.tensor = None  # only the sweep by query reads these two
    t_dlse: tl.tensor = None


class MaskRound(NamedTuple):
    """One launch that writes the gradient of a mask. See `place_in_round`."""

    gradient: Aligned = None
    run: tl.int32 = 1
    first: tl.int32 = 0
    size: tl.int32 = 1
    ADDS: tl.constexpr = False


class BiasGradients(NamedTuple):
    """Where a pullback writes the gradients of the mask and the slopes."""

    mask: MaskRound = MaskRound()  # by query
    slopes: Aligned = None  # by query: a term for each
    key_sums: Aligned = None  # by key: tdS summed over each query head's interior and edge tiles


class Survey(NamedTuple):
    """The kind of each square block of pairs, and the tokens that take part."""

    blocks: Aligned  # (rows, heads, query blocks, key blocks)
    seen: Aligned  # (rows, heads, Sq + Sk)
    heads: tl.int32
    query_blocks: tl.int32
    key_blocks: tl.int32
    BLOCK: tl.constexpr
