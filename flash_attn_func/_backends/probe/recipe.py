"""Shrinks a call to the description of a small, awkward problem that takes the same kernel.

It keeps what can select a kernel or a route to one: operands, dtypes, head dims, grouped heads,
broadcasts, memory order, and how lengths and window edges relate. Sizes and values are replaced, so
that few calls need a probe of their own. An option that is not known here stays as it is.

Code that a kernel chooses by size is therefore proved only in its variant for small sizes, which
Triton has to compile as well. Examples are FlashAttention's split of the keys, and Triton's sharing
out of a kv head's query heads.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ..._problem import ROLES, UNBOUNDED, Options, Problem, ResultLayout, Slot, flatten
from ..conform import shares_offsets

_SHORT, _LONG = 139, 203  # each spans several tiles, and ends inside one
_LEFT, _RIGHT, _FAR = 37, 11, 4096  # window sides; the last hides nothing
_OFFSET_STEP = 23
_TRAILING = 3  # packed tokens that belong to no sequence
_PAGE = 256  # kernels that read pages ask whether this divides their size
_DROPOUT, _SOFTCAP = 0.25, 2.0
_REPLACED_OPTIONS = {
    *("max_seqlen_q", "max_seqlen_k", "q_offset", "window_left", "window_right"),
    *("scale", "softcap", "dropout_p", "backend", "program_floats", "program_integers"),
}
_kept = attrgetter(*[name for name in Options._fields if name not in _REPLACED_OPTIONS])


class Lengths(NamedTuple):
    """Of each sequence in a batch row."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]


_FEWER_QUERIES = Lengths((_SHORT,), (_LONG,))
_MORE_QUERIES = Lengths((_LONG,), (_SHORT,))
_EQUAL = Lengths((_SHORT,), (_SHORT,))
_ONE_QUERY = Lengths((1,), (_LONG,))
_WHOLE_TILES = Lengths((256,), (256,))
_PACKED_UNEVEN = Lengths((_SHORT, 0, 5, 41), (_LONG, 7, 0, 17))
_PACKED_EQUAL = Lengths((_SHORT, 0, 1, 41), (_SHORT, 0, 1, 41))
_PACKED_FEW_QUERIES = Lengths((41, 0, 5, 23), (_LONG, 7, 0, 17))
_PACKED_ONE_QUERY = Lengths((1, 1, 0, 1), (_LONG, 1, 7, 17))

# The axes after the batch, by role or else by name. None stays as it is.
_AXES: dict[str, tuple[str | None, ...]] = {
    "rows": ("queries", "heads", None),
    "keys": ("keys", "kv_heads", None),
    "statistics": ("heads", "queries"),
    "scores": ("heads", "queries", "keys"),
    "sequences": ("sequences", "heads"),
    "q_segments": ("queries",),
    "kv_segments": ("keys",),
    "q_offsets": ("sequences",),
    "cu_seqlens_q": ("offsets",),
    "cu_seqlens_k": ("offsets",),
    "seeds": (),
    "block_table": ("sequences", "pages"),
}
_POOL_AXES = "blocks", "page", "kv_heads", None


class Operand(NamedTuple):
    slot: Slot
    dtype: torch.dtype
    shape: tuple[int, ...] | None = None  # None for one of unknown meaning: the call's own serves
    stored: tuple[int, ...] = ()  # the shape before `expand`
    heads_first: bool = False  # in memory


class Recipe(NamedTuple):
    operands: tuple[Operand, ...]
    terms: int
    results: tuple[str, ...]
    options: Options
    result_layout: ResultLayout
    lengths: Lengths


def recipes(problem: Problem) -> tuple[Recipe, ...]:
    """The one most like the call, then some for a back end that would decline it.

    Those for a vendor's dropout all have to pass. They read no length or stride, since a compiled
    graph keeps the choice of that kernel when sizes change.
    """
    if problem.options.kernel_dropout:
        unseeded = problem.layout._replace(seeds=None)
        problem = problem._replace(layout=unseeded, result_layout="contiguous")
    return tuple([_recipe(problem, lengths) for lengths in dict.fromkeys(_choices(problem))])


def family_of(problem: Problem) -> Hashable:
    """Calls of one family have the same recipes. It is quick to find, and holds no length."""
    options, q, k, v = problem.options, problem.q, problem.k, problem.v
    fields = sum(problem.inputs + problem.cotangents, problem.layout + problem.saved)
    (heads, dim), window = q.shape[-2:], _window(problem)
    return (
        _choices(problem),
        (heads == k.shape[-2], dim, v.shape[-1], _page_size(problem)),
        # These lengths have two diagonals, which tell every kind of offset apart.
        (window, _offset(problem, _FEWER_QUERIES, *window)),
        (_sign(options.scale), not options.softcap, not options.dropout_p, _kept(options)),
        (problem.needs, problem.return_dmask, problem.result_layout),
        (len(problem.inputs), problem.earlier_terms),
        *[None if field is None else _form(field) for field in fields],
    )


def _form(field: Tensor | Mapping[str, Tensor]) -> Hashable:
    """All that `_operand` reads of a tensor."""
    if not isinstance(field, Tensor):
        return tuple([(name, tensor.dtype) for name, tensor in field.items()])
    shape, strides = field.shape, field.stride()
    return (
        field.dtype,
        tuple([size == 1 for size in shape]) if 1 in shape else len(shape),
        0 in strides and tuple(map(bool, strides)),
        len(strides) > 2 and strides[-2] > strides[-3],
    )


def _choices(problem: Problem) -> tuple[Lengths, ...]:
    if problem.options.kernel_dropout:
        dense, packed = (_FEWER_QUERIES, _MORE_QUERIES, _EQUAL), (_PACKED_UNEVEN, _PACKED_EQUAL)
        choices: tuple[Lengths, ...] = packed if problem.packed else dense
    elif problem.packed:
        choices = _like_packed(problem), _PACKED_EQUAL, _PACKED_FEW_QUERIES, _WHOLE_TILES
    else:
        choices = _like_dense(problem), _EQUAL, _WHOLE_TILES
    table = problem.layout.block_table
    if table is not None and table.shape[-1] > 1:  # so that a sequence crosses a page's end
        page = _page_size(problem)
        choices = tuple(
            [Lengths(queries, (keys[0] + page, *keys[1:])) for queries, keys in choices]
        )
    if problem.options.program is not None or problem.inputs[0].captured:
        return tuple([_within_the_call(problem, lengths) for lengths in choices])
    return choices


def _like_dense(problem: Problem) -> Lengths:
    queries, keys = problem.q.shape[-3], problem.k.shape[-3]
    if queries == keys:
        return _EQUAL
    return _ONE_QUERY if queries == 1 else _FEWER_QUERIES if queries < keys else _MORE_QUERIES


def _like_packed(problem: Problem) -> Lengths:
    if shares_offsets(problem):
        return _PACKED_EQUAL
    return _PACKED_ONE_QUERY if problem.options.max_seqlen_q == 1 else _PACKED_UNEVEN


def _recipe(problem: Problem, lengths: Lengths) -> Recipe:
    header, tensors = flatten(problem)
    sizes = _sizes(problem, lengths, _page_size(problem))
    pairs = zip(header.slots, tensors, strict=True)
    operands = tuple([_operand(problem, slot, tensor, sizes) for slot, tensor in pairs])
    options = _options(problem, lengths)
    return Recipe(operands, header.terms, header.results, options, header.result_layout, lengths)


def _page_size(problem: Problem) -> int:
    """A table with one page for each sequence keeps that form. 0 without a table."""
    table = problem.layout.block_table
    if table is None:
        return 0
    size = problem.k.shape[-3]
    if table.shape[-1] == 1:
        return _LONG if size % _PAGE else _PAGE
    return min(size, _PAGE + size % _PAGE)


def _within_the_call(problem: Problem, lengths: Lengths) -> Lengths:
    """A program, or a captured tensor, may hold only at the call's own positions."""
    sequences, queries, keys = 1, problem.q.shape[-3], problem.k.shape[-3]
    if problem.layout.cu_seqlens_q is not None:
        sequences = problem.layout.cu_seqlens_q.shape[-1] - 1
        queries, keys = problem.options.max_seqlen_q, problem.options.max_seqlen_k
    lengths = Lengths(*(side[:sequences] for side in lengths))
    while sum(lengths.queries) > queries or sum(lengths.keys) > keys:
        halved = ((max(1, first // 2), *(n // 2 for n in rest)) for first, *rest in lengths)
        lengths = Lengths(*halved)
    return lengths


def _few(count: int) -> int:
    return 1 if count == 1 else 2


def _sizes(problem: Problem, lengths: Lengths, page: int) -> dict[str, int]:
    heads, kv_heads = problem.q.shape[-2], problem.k.shape[-2]
    sequences, trailing = len(lengths.queries), _TRAILING * problem.packed
    pages = -(-max(lengths.keys) // page) if page else 0
    return {
        "queries": sum(lengths.queries) + trailing,
        "keys": sum(lengths.keys) + trailing,
        "heads": _few(kv_heads) * _few(heads // kv_heads),
        "kv_heads": _few(kv_heads),
        "sequences": sequences,
        "offsets": sequences + 1,
        "page": page,
        "pages": pages,
        "blocks": sequences * pages + 1,
    }


def _operand(problem: Problem, slot: Slot, tensor: Tensor, sizes: dict[str, int]) -> Operand:
    role = ROLES.get(slot.name, slot.name)
    axes = _POOL_AXES if role == "keys" and sizes["pages"] else _AXES.get(role)
    if axes is None:
        return Operand(slot, tensor.dtype)
    batch = tensor.dim() - len(axes)
    shape = [_few(size) for size in tensor.shape[:batch]]
    own_sizes = {"queries": problem.q.shape[-3], "keys": problem.k.shape[-3]}
    for axis, size in zip(axes, tensor.shape[batch:], strict=True):
        is_broadcast = role == "scores" and size == 1 and own_sizes.get(axis or "") != 1
        shape.append(1 if is_broadcast else int(size) if axis is None else sizes[axis])
    if problem.options.kernel_dropout or not (slot.name in ROLES or role == "q_offsets"):
        return Operand(slot, tensor.dtype, tuple(shape), tuple(shape))

    strides, stored, has_heads = tensor.stride(), list(shape), role in ("rows", "keys")
    if slot.part != "saved":  # whose values are not ours to choose
        for axis_index in range(batch if has_heads else len(shape)):
            if strides[axis_index] == 0:
                stored[axis_index] = 1
    heads_first = has_heads and strides[-2] > strides[-3] > 0
    return Operand(slot, tensor.dtype, tuple(shape), tuple(stored), heads_first)


def _options(problem: Problem, lengths: Lengths) -> Options:
    options, sign = problem.options, _sign(problem.options.scale)
    scale = None if sign is None else sign * 0.9 * int(problem.q.shape[-1]) ** -0.5
    left, right = _window(problem)
    return options._replace(
        max_seqlen_q=max(lengths.queries) * problem.packed,
        max_seqlen_k=max(lengths.keys) * problem.packed,
        q_offset=_offset(problem, lengths, left, right),
        window_left=left,
        window_right=right,
        scale=scale,
        softcap=_SOFTCAP if options.softcap else 0.0,
        dropout_p=_DROPOUT if options.dropout_p else 0.0,
        backend=None,
        program_floats=(),  # the call's own serve, but new ones need no new probe
        program_integers=(),
    )


def _sign(scale: float | None) -> float | None:
    return None if scale is None else 1.0 if scale > 0 else -1.0 if scale < 0 else 0.0


def _has_one_known_diagonal(problem: Problem) -> bool:
    is_uniform = not problem.packed and problem.layout.q_offsets is None
    return is_uniform and not problem.options.kernel_dropout


def _window(problem: Problem) -> tuple[int, int]:
    """A side that hides nothing stays so, since a back end may take the call only for that."""
    left, right = problem.options.window_left, problem.options.window_right
    if left == UNBOUNDED and right <= 0:
        return left, right
    left_is_idle = right_is_idle = False
    if _has_one_known_diagonal(problem):
        left_is_idle = problem.offset - left + problem.q.shape[-3] <= 1
        right_is_idle = problem.offset + right + 1 >= problem.k.shape[-3]
    if problem.options.program is not None:  # which may hold only within the call's own window
        return min(left, _LEFT), min(right, _RIGHT)
    if left != UNBOUNDED:
        left = _FAR if left_is_idle else _LEFT
    if right > 0:
        return left, _FAR if right_is_idle else _RIGHT
    return left, 0 if right == 0 else UNBOUNDED


def _offset(problem: Problem, lengths: Lengths, left: int, right: int) -> int | None:
    """It puts the window's right edge on the same side of both corners' diagonals as the call's."""
    offset = problem.options.q_offset
    if offset is None:
        return None
    if not _has_one_known_diagonal(problem):
        return 0 if type(offset) is int and offset == 0 else _OFFSET_STEP
    own, diagonal = problem.k.shape[-3] - problem.q.shape[-3], lengths.keys[0] - lengths.queries[0]
    if offset in (0, own):
        return 0 if offset == 0 else diagonal
    if right == 0 and left in (UNBOUNDED, _FAR) and offset + 1 >= problem.k.shape[-3]:
        return lengths.keys[0]  # causal, yet it hides nothing
    reach = right if right == _RIGHT else 0
    edge = offset + (problem.options.window_right if reach else 0)
    if edge < min(0, own):
        return min(0, diagonal) - _OFFSET_STEP - reach
    if edge > max(0, own):
        return max(0, diagonal) + _OFFSET_STEP - reach
    return (0 if edge == 0 else diagonal if edge == own else diagonal // 2) - reach
