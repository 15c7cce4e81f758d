"""Attention over a sequence that is spread across the ranks of a process group."""

from __future__ import annotations

import zlib
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ._api.merge import merge_attention
from ._api.overloads import typed_by_flags
from ._distributed.all_to_all import gather, reshard
from ._distributed.detection import is_dtensor
from ._distributed.head_split import repeat_heads, repeats_for_cuts, shard_seeds
from ._distributed.rank_agreement import report_rejection, require_agreement
from ._interface.arguments import Request, dense_request
from ._interface.attend import attend
from ._interface.dropout import seeds_from
from ._interface.scalars import as_bool
from ._mods.callables import MaskMod, Recording, ScoreMod, record, with_program
from ._problem import Inputs, present
from ._torch_internals import forward_mode_active, never_compiled

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["merge_attention", "sequence_parallel_attn_func"]

_SEQUENCE, _HEADS = 1, 2


@typed_by_flags
@never_compiled  # Dynamo drops a Function's jvp rule, and the ranks' check reads tensor values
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
    group: dist.ProcessGroup | DeviceMesh | None = None,
    check_ranks: bool = True,
) -> Any:
    """`flash_attn_func` over the ranks' slices laid end to end, in rank order.

    Ranks trade their tokens for a share of the heads, attend, and trade back. Every rank of the
    group must make the call, and take the same derivatives of it.

    q, k, v and the segment ids are this rank's slices. Every other option describes the whole
    sequence and all the heads, and must be the same on every rank. The gradient of such a shared
    tensor is this rank's share: as for any weight that the ranks replicate, the shares add up to
    the gradient of the sum of their losses.

    Positions, also those that `score_mod` and `mask_mod` see, count in the whole sequence. Use
    segment ids for packed documents. Dropout masks are independent across ranks, even if the ranks
    share a seed.

    Args:
        q: (batch, seqlen_q / ranks, heads, headdim). The ranks must divide the heads.
        k: (batch, seqlen_k / ranks, kv_heads, headdim). Any kv_heads that divides the heads.
        v: (batch, seqlen_k / ranks, kv_heads, headdim_v).
        group: A process group or a 1-D device mesh. Defaults to all ranks.
        check_ranks: Compare shapes and options across the ranks first, so that a bad call on one
            raises on all and the group stays usable. It gathers 2 KiB from each rank: shapes,
            dtypes, scalar options, vmap sizes and which tensors require grad. False saves that,
            but a bad call may then hang.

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
    group = _as_process_group(group)
    check_ranks = as_bool("check_ranks", check_ranks) and group.size() > 1
    try:
        request = _checked_request(
            group.size(), q, k, v, attn_mask,
            dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal,
            window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes,
            deterministic=deterministic, return_attn_probs=return_attn_probs,
            q_segment_ids=q_segment_ids, kv_segment_ids=kv_segment_ids, q_offset=q_offset,
            sinks=sinks, return_lse=return_lse,
        )  # fmt: skip
        if score_mod is not None or mask_mod is not None:
            request = _with_mods(group, request, record(score_mod, mask_mod, q))
    except Exception as error:
        if check_ranks:
            report_rejection(group, error, q)
        raise
    if check_ranks:
        require_agreement(group, _facts(request), q)
    if group.size() == 1:
        return attend(request)
    with seeds_from(partial(shard_seeds, group.rank(), group.size())):
        return _for_own_queries(group, attend(_for_own_heads(group, request)))


def _as_process_group(group: Any) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first")
    if group is None:
        group = dist.group.WORLD
    elif hasattr(group, "get_group") and group.ndim == 1:
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group or a 1-D device mesh with this rank in it, got {group}"
        )
    return group


def _checked_request(
    ranks: int, q: Tensor, k: Tensor, v: Tensor, attn_mask: object, **options: object
) -> Request:
    """This rank's tokens, with the mask of the whole sequence."""
    for name, value in {"q": q, "k": k, "v": v, "attn_mask": attn_mask, **options}.items():
        if is_dtensor(value):
            raise TypeError(f"{name} must be a plain tensor, got a DTensor")
    request = dense_request(q, k, v, **options)
    problem = request.problem
    if q.shape[_HEADS] % ranks:
        raise ValueError(f"the {ranks} ranks must divide the heads of q, got {q.shape[_HEADS]}")
    if attn_mask is None:
        return request

    def as_if_whole(x: Tensor) -> Tensor:
        batch, length, *rest = x.shape
        return x.new_empty(()).expand(batch, ranks * length, *rest)

    whole_q, whole_k, whole_v = map(as_if_whole, (problem.q, problem.k, problem.v))
    mask = dense_request(whole_q, whole_k, whole_v, attn_mask=attn_mask).problem.mask
    return request._replace(problem=problem.with_inputs(mask=mask))


def _with_mods(group: dist.ProcessGroup, request: Request, recording: Recording) -> Request:
    """The functions will run on the whole sequence, and on this rank's share of the heads."""
    q = request.problem.q
    heads = torch.arange(q.shape[_HEADS], device=q.device).tensor_split(group.size())[group.rank()]
    problem = with_program(request.problem, recording.with_positions("head", heads))
    return request._replace(problem=problem)


def _facts(request: Request) -> dict[str, object]:
    """Whatever decides which exchanges a call makes, or which function it computes."""
    problem = request.problem
    options, layout = problem.options, problem.layout
    program = options.program, options.program_floats, options.program_integers
    captured = problem.inputs[0].captured or {}
    return {
        "q": problem.q,
        "k": problem.k,
        "v": problem.v,
        "dropout_p": options.dropout_p,
        "softmax_scale": options.scale,
        "causal and window_size, as (left, right)": (options.window_left, options.window_right),
        "softcap": options.softcap,
        "alibi_slopes": problem.slopes,
        "return_attn_probs": request.return_attn_probs,
        "attn_mask": problem.mask,
        "q_segment_ids": layout.q_segments,
        "kv_segment_ids": layout.kv_segments,
        "whether kv_segment_ids is q's": layout.kv_segments is layout.q_segments,
        "q_offset": options.q_offset if layout.q_offsets is None else layout.q_offsets,
        "sinks": request.sinks,
        "return_lse": request.return_lse,
        "use_backend": options.backend,
        "whether forward mode is on": forward_mode_active(),
        "score_mod and mask_mod, as a checksum": zlib.crc32(repr(program).encode()),
        **{f"captured tensor {i}": tensor for i, tensor in enumerate(captured.values())},
    }


def _for_own_heads(group: dist.ProcessGroup, request: Request) -> Request:
    """The request for the whole sequence and this rank's share of the heads."""
    ranks, rank, problem = group.size(), group.rank(), request.problem
    heads = problem.q.shape[_HEADS]
    share = heads // ranks
    repeats = repeats_for_cuts(heads // problem.k.shape[_HEADS], share) if heads else ranks

    def whole_sequence(x: Tensor, repeats: int) -> Tensor:
        return reshard(group, (repeat_heads(x, repeats, _HEADS), _HEADS, _SEQUENCE))[0]

    def own_heads(x: Tensor | None, axis: int) -> Tensor | None:
        return x if x is None or x.shape[axis] == 1 else x.narrow(axis, rank * share, share)

    inputs = Inputs(
        whole_sequence(problem.q, 1),
        whole_sequence(problem.k, repeats),
        whole_sequence(problem.v, repeats),
        own_heads(problem.mask, 1),
        own_heads(problem.slopes, -1),
        problem.inputs[0].captured,
    )
    layout = problem.layout
    if layout.q_segments is not None:
        q_ids = kv_ids = gather(group, layout.q_segments, _SEQUENCE)
        if layout.kv_segments is not layout.q_segments:
            kv_ids = gather(group, present(layout.kv_segments), _SEQUENCE)
        layout = layout._replace(q_segments=q_ids, kv_segments=kv_ids)
    problem = problem._replace(inputs=(inputs,), layout=layout)
    return request._replace(problem=problem, sinks=own_heads(request.sinks, 0))


def _for_own_queries(group: dist.ProcessGroup, result: Any) -> Any:
    """From this rank's heads of (out, lse, S_dmask) to its rows of them."""
    if isinstance(result, Tensor):
        return reshard(group, (result, _SEQUENCE, _HEADS))[0]
    out, lse, *dmasks = result
    if not dmasks:
        return reshard(group, (out, _SEQUENCE, _HEADS), (lse, 2, 1))
    (dmask,) = dmasks
    if dmask.dim() == 4:  # it is empty without dropout, and else padded to a multiple of 128
        (dmask,) = reshard(group, (dmask[:, :, : out.shape[_SEQUENCE]], 2, 1))
        dmask = F.pad(dmask, (0, 0, 0, -dmask.shape[2] % 128))
    return _for_own_queries(group, out), reshard(group, (lse, 2, 1))[0], dmask
