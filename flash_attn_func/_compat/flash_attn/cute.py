"""FlashAttention-4's options, each rewritten as a call of FlashAttention-3's adapter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._interface.scalars import as_bool, as_int, describe
from ..._interface.tensors import FP8, as_sinks
from ..._problem import UNBOUNDED
from . import hopper

_OURS = "flash_attn_func.flash_attn_func or flash_attn_varlen_func"
_SCORES = f"it is CuTe code. Write it in torch as score_mod(score, b, h, q_idx, kv_idx) for {_OURS}"
_MASK = f"Write the pattern in torch as mask_mod(b, h, q_idx, kv_idx) for {_OURS}"
REFUSED = {
    "score_mod": _SCORES,
    "score_mod_bwd": f"{_SCORES}, which derive its backward pass",
    "mask_mod": f"it is CuTe code. {_MASK}",
    "block_sparse_tensors": f"our kernels find the empty blocks themselves. {_MASK}",
    "block_sparse_tensors_bwd": f"our kernels find the empty blocks themselves. {_MASK}",
    "gather_kv_indices": f"our kernels gather no keys. {_MASK}",
    "scales": "multiply q, k and v by them, or pass them to flash_attn_func.flash_attn_3_interface",
}
_LATENT_DIM = 512  # FlashAttention-4 takes one tensor of this head dim for k and v to mean MLA


class ResolvedWindow(NamedTuple):
    """A window as FlashAttention-4's kernels get it, where even -1 moves the diagonal."""

    left: int | None
    right: int | None


def refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"flash_attn_func cannot compute FlashAttention-4's {name}: {REFUSED[name]}. "
                f"Got {describe(value)}"
            )


def attend_by(
    attend: Callable[..., Any],
    q: Any,
    k: Any,
    v: Any,
    qv: Any,
    causal: object,
    window_size: object,
    sinks: Any,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`attend` is `hopper.attend_dense` or `attend_varlen`, and takes the options."""
    if not isinstance(v, Tensor) or v.dim() < 3:
        raise TypeError(f"v must be a tensor of three or four axes, got {describe(v)}")
    is_latent = (q is None and k is None) or (v.shape[-1] == _LATENT_DIM and k is v)
    has_heads_last = is_latent or qv is not None
    if is_latent:
        q, k, qv = q if qv is None else qv, v, None
    if v.dtype in (FP8, torch.float8_e5m2):  # whose values bfloat16 holds exactly
        fp8 = v.dtype
        q, k, v, qv = (
            x.bfloat16() if isinstance(x, Tensor) and x.dtype is fp8 else x for x in (q, k, v, qv)
        )
    if sinks is not None and isinstance(q, Tensor) and q.dim() > 2:  # for an error in its own name
        sinks = as_sinks("learnable_sink", sinks, q)
    window, shift = _window_and_shift(window_size, as_bool("causal", causal))
    out, lse = attend(
        q, k, v, extras=hopper.Extras(qv), window_size=window, shift=shift, sinks=sinks,
        return_lse=True, **options,
    )  # fmt: skip
    return out, lse.transpose(-2, -1).contiguous() if has_heads_last else lse


def attend_varlen(
    q: Tensor, k: Tensor, v: Tensor, longest_q: Any, longest_k: Any, **options: Any
) -> Any:
    if options["page_table"] is not None and options["cu_k"] is not None:
        raise ValueError(
            f"cu_seqlens_k must be None with a page_table, got {describe(options['cu_k'])}"
        )
    if longest_q is None and isinstance(q, Tensor):
        longest_q = q.shape[0]
    if longest_k is None and options["page_table"] is None:
        longest_k = v.shape[0]
    return hopper.attend_varlen(q, k, v, longest_q=longest_q, longest_k=longest_k, **options)


def _window_and_shift(window_size: Any, causal: bool) -> tuple[tuple[int, int], int]:
    """Our window, around a diagonal that lies `shift` keys to the right of the usual one.

    Up to 4.0.0b40 a lone negative side moves the diagonal, and in 4.0.0b43 it is no bound. Nobody
    writes -2 for no bound, or (-1, 0) for an empty window, but (5, -1) could mean either.
    """
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {describe(window_size)}")
    left, right = (None if side is None else as_int("window_size", side) for side in window_size)
    right = 0 if causal else right
    sides = [side for side in (left, right) if side is not None]
    moved = 0
    if sides and min(sides) < 0 and (len(sides) == 1 or max(sides) > 0):
        moved = min(sides)
        may_be_no_bound = moved == -1 and not isinstance(window_size, ResolvedWindow)
        if may_be_no_bound or (len(sides) == 2 and sum(sides) < 0):
            raise ValueError(
                f"window_size=({left}, {right}) is ambiguous, as releases of FlashAttention-4 "
                "disagree on it. For no bound, write None. To move the diagonal, use the q_offset "
                f"of {_OURS}"
            )
    left_bound, right_bound = (
        UNBOUNDED if side is None else max(side + moved, 0 if moved else UNBOUNDED)
        for side in (left, right)
    )
    return (left_bound, right_bound), moved if moved == right else -moved
