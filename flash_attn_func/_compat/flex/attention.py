"""torch's `flex_attention`, translated into a call of our core."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ..._api.leaf import leaf
from ..._interface.arguments import dense_request
from ..._interface.attend import attend
from ..._interface.scalars import as_bool, describe
from ..._interface.scale import as_scale
from ..._interface.tensors import attention_dtype, check_rank
from ..._mods.callables import MaskMod, ScoreMod
from ..._problem import accumulation_dtype
from ..._torch_internals.sizes import is_assured, is_known
from ..sdpa.conventions import as_fused_result
from .block_mask import as_mask_mod

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

_AXES = ("batch", "heads", "length", "dim")


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, differentiable to any order.

    It is fused without `torch.compile`, and the tensors that `score_mod` captures have derivatives.

    Args:
        query: (batch, heads, length_q, dim).
        key: (batch or 1, kv_heads, length_k, dim). It and value may have other dtypes than query,
            such as fp8. They are then converted, and the result has query's dtype.
        value: (batch or 1, kv_heads, length_k, dim_v).
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns a pair's new score.
        block_mask: A pair is visible in a full block, or in a partial one where the mask's
            `mask_mod` holds, as in torch's compiled kernels.
        scale: Defaults to 1 / sqrt(dim). A tensor is differentiable.
        enable_gqa: Let kv_heads be any divisor of heads.
        return_lse: Return (out, lse).
        kernel_options: Tuning for torch's own kernels. It has no effect.
        return_aux: Return (out, AuxOutput). Its max_scores have no derivative, and cost one more
            forward pass.

    Returns:
        out (batch, heads, length_q, dim_v). lse and max_scores are (batch, heads, length_q).

    Example:
        >>> q = torch.randn(1, 2, 16, 8)
        >>> table = torch.zeros(2, 31, requires_grad=True)
        >>> out = flex_attention(q, q, q, lambda s, b, h, i, j: s + table[h, i - j + 15])
        >>> torch.autograd.grad(out.sum(), table)[0].shape
        torch.Size([2, 31])
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_rank(name, tensor, _AXES)
    return_lse = as_bool("return_lse", return_lse)
    if return_lse and return_aux is not None:
        raise ValueError(f"return_lse=True cannot be combined with return_aux, got {return_aux}")
    mask_mod = None if block_mask is None else as_mask_mod(block_mask, query, key)
    result_dtype = None
    if not query.dtype is key.dtype is value.dtype or query.dtype.itemsize == 1:
        result_dtype = attention_dtype(query)
        query, key, value = _in_one_dtype(query, key, value)
    out, lse = heads_first_flex(query, key, value, scale, enable_gqa, score_mod, mask_mod)
    out = out if result_dtype is None else out.to(result_dtype)
    if return_aux is None:
        return (out, lse) if return_lse else out

    from torch.nn.attention.flex_attention import AuxOutput

    largest = None
    if return_aux.max_scores:
        largest = _largest_scores(lse, query, key, scale, enable_gqa, score_mod, mask_mod)
    return out, AuxOutput(lse=lse if return_aux.lse else None, max_scores=largest)


flex_attention.__module__ = "flash_attn_func"


def _in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    """The narrowest that loses nothing of what torch computes with, which is float32 or q's."""
    for name, tensor in zip(("query", "key", "value"), tensors, strict=True):
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must be floating point, got {describe(tensor)}")
    # Either half type holds every value of fp8.
    wide = [x.dtype for x in tensors if x.dtype.itemsize > 1] or [torch.bfloat16]
    is_one_half_type = all(dtype is wide[0] and dtype.itemsize == 2 for dtype in wide)
    dtype = wide[0] if is_one_half_type else accumulation_dtype(tensors[0].dtype)
    return [tensor.to(dtype) for tensor in tensors]


@leaf
def heads_first_flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | Tensor | None,
    enable_gqa: bool,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> tuple[Tensor, Tensor]:
    if not as_bool("enable_gqa", enable_gqa) and not is_assured(query.shape[1] == key.shape[1]):
        raise ValueError(
            f"query and key must have the same heads unless enable_gqa=True, got {query.shape[1]} "
            f"and {key.shape[1]}"
        )
    if scale is not None and not isinstance(scale, Tensor):
        scale = as_scale("scale", scale, query.dtype)
    batch = query.shape[0]
    key, value = (
        x.expand(batch, -1, -1, -1)
        if not is_known(x.shape[0] == batch) and is_known(x.shape[0] == 1)
        else x
        for x in (key, value)
    )
    request = dense_request(
        *(x.transpose(1, 2) for x in (query, key, value)),
        softmax_scale=scale, score_mod=score_mod, mask_mod=mask_mod, return_lse=True,
    )  # fmt: skip
    out, lse = cast(tuple[Tensor, Tensor], attend(request.with_result_layout("like_inputs")))
    return as_fused_result(out.transpose(1, 2), query), lse


def _largest_scores(
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    scale: float | Tensor | None,
    enable_gqa: bool,
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
) -> Tensor:
    """logsumexp(c S) / c is within log(keys) / c of the largest S, and a power of 2 is exact.

    Where c S would overflow, the plain logsumexp is that close already.
    """
    sharpness = 2.0 ** (64 if query.dtype is torch.float64 else 32)

    def sharpened(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (score if score_mod is None else score_mod(score, b, h, q_idx, kv_idx)) * sharpness

    _, sharp = heads_first_flex(query, key, key, scale, enable_gqa, sharpened, mask_mod)
    return torch.where(sharp.isfinite(), sharp / sharpness, lse).detach()
