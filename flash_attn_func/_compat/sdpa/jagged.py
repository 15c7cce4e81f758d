"""The SDPA drop-in on jagged nested tensors, whose values are packed sequences already."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._interface.scalars import as_bool, as_float, describe
from ..._interface.scale import as_scale
from ..._torch_internals.jagged import longest_length, ragged_axis, structure_of
from ..._tracing.indices import checked_indices
from ..flash_attn import hopper
from .jagged_views import nested_from, values_of


def are_jagged_sequences(*tensors: object) -> bool:
    """Whether each is (batch, heads, ragged length, dim), or each is that without the heads."""
    forms = [(x.dim(), ragged_axis(x)) if isinstance(x, Tensor) else None for x in tensors]
    return forms[0] in ((4, 2), (3, 1)) and all(form == forms[0] for form in forms)


def attend_jagged(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | Tensor | None,
    enable_gqa: bool,
) -> Tensor:
    if attn_mask is not None:
        raise ValueError(
            "attn_mask must be None with jagged tensors, as in torch. Pass is_causal=True, or give "
            f"flash_attn_varlen_func a mask_mod. Got {type(attn_mask).__name__}"
        )
    is_causal, enable_gqa = as_bool("is_causal", is_causal), as_bool("enable_gqa", enable_gqa)
    dropout_p = as_float("dropout_p", dropout_p)
    if scale is not None and not isinstance(scale, Tensor):
        scale = as_scale("scale", scale, query.dtype)
    q, k, v = _packed(query), _packed(key), _packed(value)
    if not enable_gqa and k.shape[1] != q.shape[1] and k.shape[1] != 1:
        raise ValueError(
            f"query and key must have the same heads unless enable_gqa=True, got {q.shape[1]} and "
            f"{k.shape[1]}"
        )
    key_offsets = _shared("offsets", key.offsets(), value.offsets())
    key_lengths = _shared("lengths", key.lengths(), value.lengths())
    offsets, lengths = query.offsets(), query.lengths()
    is_square = offsets is key_offsets and lengths is key_lengths
    out = hopper.attend_varlen(
        q, k, v, offsets, key_offsets,
        longest_length(query, q.shape[0]), longest_length(key, k.shape[0]), hopper.Extras(),
        seqused_q=lengths, seqused_k=key_lengths, softmax_scale=scale, causal=is_causal,
        dropout_p=0.0 if dropout_p == 1.0 else dropout_p,
        q_offset=0 if is_causal and not is_square else None,  # which more kernels can take
    )  # fmt: skip
    out = out * 0.0 if dropout_p == 1.0 else out
    values = out.transpose(0, 1) if query.dim() == 4 else out.squeeze(1)
    return nested_from(values, structure_of(query))


def _packed(tensor: Tensor) -> Tensor:
    """(total, heads, dim). An operation on the values costs far less than one on the tensor."""
    values = values_of(tensor)
    return values.transpose(0, 1) if tensor.dim() == 4 else values.unsqueeze(1)


def _shared(name: str, of_key: Any, of_value: Any) -> Any:
    """The offsets or lengths of the key, which must equal those of the value."""
    if of_key is of_value:
        return of_key
    if of_key is None or of_value is None or of_key.shape != of_value.shape:
        raise ValueError(
            f"key and value must have the same {name}, got {describe(of_key)} and "
            f"{describe(of_value)}"
        )
    rule = f"the difference between the {name} of key and value"
    return of_key + checked_indices(of_key - of_value, 1, rule)
