"""Attention over a sequence that is spread across ranks, and the ways to spread and gather one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.kernels import uncompiled
from .._distributed.detection import is_dtensor
from .._distributed.grid import LAYOUTS, Grid, check_choice, names_of, place_of
from .._distributed.sequence_parallel import attend_on_grid
from .._interface.scalars import as_bool, as_int, describe
from .._mods.callables import MaskMod, ScoreMod
from .._ranks.agreement import summary
from .._ranks.deal import Deal
from .._torch_internals import never_compiled
from .leaf import leaf
from .overloads import typed_by_flags

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

Layout = Literal["contiguous", "zigzag"]


@typed_by_flags
def sequence_parallel_attn_func(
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
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    *,
    group: ProcessGroup | DeviceMesh | None = None,
    check_ranks: bool = True,
    strategy: Literal["auto", "heads", "ring"] = "auto",
    layout: Layout = "contiguous",
) -> Any:
    """`flash_attn_func` over a sequence of which each rank holds a slice.

    Every rank of the group must make the call, and take the same derivatives of it.

    q, k, v and the segment ids are this rank's slices. Every other option describes the whole
    sequence and all the heads, and must be the same on every rank. The gradient of such a shared
    tensor is this rank's share: as for any weight that the ranks replicate, the shares add up to
    the gradient of the sum of their losses.

    Positions, also those that `score_mod` and `mask_mod` see, count in the whole sequence. Use
    segment ids for packed documents. Dropout masks are independent across ranks, even if the ranks
    share a seed.

    Args:
        q: (batch, this rank's queries, heads, headdim). Slices may be unequal or empty.
        k: (batch, this rank's keys, kv_heads, headdim). Any kv_heads that divides the heads.
        v: (batch, this rank's keys, kv_heads, headdim_v).
        group: A process group or a device mesh. Defaults to all ranks. A 2-D mesh has a ring along
            its first axis and a head exchange along its second, and its ranks count row by row.
        check_ranks: Compare shapes and options across the ranks first, so that a bad call on one
            raises on all and the group stays usable. It gathers 2 KiB from each rank, and again in
            each pass of a ring. False saves that and lets the call compile without a graph break,
            but you then promise that the slices are equal. A bad call may hang or abort.
        strategy: With "heads", ranks trade their tokens for a share of the heads, attend, and trade
            back. With "ring", each rank keeps its queries and reads the others' keys in turn.
            "auto" is "heads" if the ranks divide the heads, and otherwise "ring".
        layout: With "contiguous", the slices lie end to end in rank order. With "zigzag", rank r of
            P holds chunks r and 2P - 1 - r, as `shard_sequence` cuts them. That gives the ranks of
            a causal ring equal work.

    Returns:
        What `flash_attn_func` returns, for this rank's queries.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> q, k, v = torch.randn(3, 2, 16, 4, 8)  # this rank's 16 tokens
        >>> sequence_parallel_attn_func(q, k, v, causal=True).shape
        torch.Size([2, 16, 4, 8])
        >>> dist.destroy_process_group()
    """
    arguments: dict[str, Any] = dict(  # noqa: C408
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, deterministic=deterministic,
        return_attn_probs=return_attn_probs, attn_mask=attn_mask, q_segment_ids=q_segment_ids,
        kv_segment_ids=kv_segment_ids, q_offset=q_offset, sinks=sinks, return_lse=return_lse,
        score_mod=score_mod, mask_mod=mask_mod, strategy=strategy, layout=layout,
    )  # fmt: skip
    if is_dynamo_compiling() and check_ranks is False:
        return attend_across_ranks(q, k, v, names_of(group), False, **arguments)
    # The ranks' check reads tensor values, so it is a graph break.
    return uncompiled(_call_eagerly, q, k, v, group, check_ranks, arguments)


def _call_eagerly(
    q: Tensor, k: Tensor, v: Tensor, group: object, check_ranks: object, arguments: dict[str, Any]
) -> Any:
    grid = Grid.of(group, as_bool("check_ranks", check_ranks), q)
    with grid.sharing_errors(q):
        for name, value in {"q": q, "k": k, "v": v, **arguments}.items():
            _require_plain(name, value)
    return attend_across_ranks(q, k, v, grid.names, grid.checks_ranks, **arguments)


@leaf
def attend_across_ranks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    groups: tuple[str, ...],
    checks_ranks: bool,
    score_mod: object = None,
    mask_mod: object = None,
    *,
    attn_mask: object,
    strategy: str,
    layout: str,
    **options: object,
) -> Any:
    grid, mods = Grid(groups, checks_ranks), (score_mod, mask_mod)
    return attend_on_grid(grid, (q, k, v), attn_mask, mods, strategy, layout, options)


def shard_sequence(
    tensor: Tensor,
    dim: int = 1,
    *,
    group: ProcessGroup | DeviceMesh | None = None,
    layout: Layout = "contiguous",
) -> Tensor:
    """This rank's slice of a tensor that every rank holds whole. It sends nothing.

    The chunks are those of `torch.tensor_split`, so any length will do.

    Args:
        tensor: Such as token ids, positions or segment ids.
        dim: The axis of the tokens.
        group: As for `sequence_parallel_attn_func`.
        layout: Likewise.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> shard_sequence(torch.arange(4), 0, layout="zigzag")
        tensor([0, 1, 2, 3])
        >>> dist.destroy_process_group()
    """
    axis, (rank, ranks) = _token_axis(tensor, dim, layout), place_of(group)
    return Deal.even(tensor.shape[axis], ranks, layout == "zigzag").slice_of(tensor, axis, rank)


@never_compiled
def gather_sequence(
    tensor: Tensor,
    dim: int = 1,
    *,
    group: ProcessGroup | DeviceMesh | None = None,
    layout: Layout = "contiguous",
) -> Tensor:
    """The whole sequence in order, on every rank, from each rank's slice.

    It has every derivative. The gradient is that of the sum of the ranks' losses, so if each rank
    computes the same loss from the result, divide it by the number of ranks.

    Args:
        tensor: This rank's slice. Slices may be unequal or empty.
        dim: The axis of the tokens.
        group: As for `sequence_parallel_attn_func`.
        layout: Likewise.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> gather_sequence(torch.ones(2, 16, 8)).shape
        torch.Size([2, 16, 8])
        >>> dist.destroy_process_group()
    """
    grid = Grid.of(group, checks_ranks=True, q=tensor)
    with grid.sharing_errors(tensor):
        axis = _token_axis(tensor, dim, layout)
        _require_plain("tensor", tensor)
        facts = {"layout": layout, "tensor": summary(tensor, axis)}
    lengths = [own for own, _ in grid.lengths(facts, tensor, (tensor.shape[axis], 0))]
    return grid.gather(tensor, axis - tensor.dim(), grid.deal("tensor", lengths, layout))


def _token_axis(tensor: object, dim: object, layout: object) -> int:
    check_choice("layout", layout, LAYOUTS)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a tensor, got {describe(tensor)}")
    axis = as_int("dim", dim)
    if not -tensor.dim() <= axis < tensor.dim():
        raise ValueError(
            f"dim must be an axis of a tensor of shape {tuple(tensor.shape)}, got {dim}"
        )
    return axis % tensor.dim()


def _require_plain(name: str, value: object) -> None:
    if is_dtensor(value):
        raise TypeError(f"{name} must be a plain tensor, got a DTensor")
