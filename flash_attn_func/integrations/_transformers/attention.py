"""The attention function that transformers calls in each layer."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..._backends.vendor.devices import HALF_TYPES
from ..._functions.flash import flash_attn_func
from ..._functions.weights import attention_weights
from ..._interface.scalars import describe
from ..._interface.tensors import attention_dtype
from ..._problem import UNBOUNDED
from .compact_mask import decode, is_compact, marks_only_padding
from .packing import split_at_offsets

_CAPTURING_MODULE = "transformers.utils.output_capturing"


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, length, dim). Returns (batch, length, heads, dim), and any weights."""
    _refuse_what_would_be_ignored(attention_mask, kwargs)
    if query.shape[0] != key.shape[0] and query.shape[0] == 1:  # learned, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    length_q, length_k = query.shape[2], key.shape[2]

    options: dict[str, Any]
    if attention_mask is None:
        options = {"window_size": (UNBOUNDED, 0 if _is_causal(module, kwargs) else UNBOUNDED)}
    elif is_compact(attention_mask):
        options = decode(attention_mask, length_q, length_k)
        if marks_only_padding(attention_mask) and _suits_flash(query, kwargs):
            del options["q_segment_ids"]
            options["attn_mask"] = (options.pop("kv_segment_ids") >= 0)[:, None, None]
        if "window_size" not in options:
            options["window_size"] = _window_of_layer(module, length_k, kwargs)
    else:
        options = {"attn_mask": attention_mask, "window_size": (UNBOUNDED, UNBOUNDED)}
    if kwargs.get("cu_seq_lens_q") is not None:
        options |= split_at_offsets(options, kwargs, query, key)
    if kwargs.get("position_bias") is not None:
        options["attn_mask"] = _with_bias(options.get("attn_mask"), kwargs["position_bias"])

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options |= {
        "softmax_scale": scaling,
        "softcap": kwargs.get("softcap") or 0.0,
        "sinks": kwargs.get("s_aux"),
    }
    dropout = dropout if module.training else 0.0
    if _wants_weights(module, kwargs):
        # Attribution methods differentiate in the weights, so the output must be made from them.
        weights = torch.nn.functional.dropout(attention_weights(q, k, **options), dropout)
        groups = value.shape[1], weights.shape[1] // value.shape[1]
        out = weights.reshape(weights.shape[0], *groups, *weights.shape[2:]) @ value.unsqueeze(2)
        return out.flatten(1, 2).transpose(1, 2).contiguous(), weights
    deterministic = kwargs.get("deterministic") or False
    out = flash_attn_func(q, k, v, dropout_p=dropout, deterministic=deterministic, **options)
    return out.contiguous(), None


def _wants_weights(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Some models, such as GPT-2, do not pass the flag on, and collect the weights by a hook."""
    if kwargs.get("output_attentions"):
        return True
    collector = getattr(sys.modules.get(_CAPTURING_MODULE), "_active_collector", None)
    if collector is None or not any("attentions" in key for key in collector.get() or ()):
        return False
    if module.training and torch.is_grad_enabled():  # a checkpoint's rerun would have no collector
        warnings.warn(
            f"{type(module).__name__} does not pass output_attentions on, so func_attention gives "
            "its weights only after model.eval()",
            stacklevel=2,
        )
        return False
    return True


def _refuse_what_would_be_ignored(mask: Tensor | None, kwargs: dict[str, Any]) -> None:
    # Sparse-attention models pass the chosen keys, and as a rule a dense mask of them too.
    has_dense_mask = mask is not None and not is_compact(mask)
    for name in ("sinks",) if has_dense_mask else ("sinks", "indices", "block_indices"):
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f"func_attention does not support this model's {name}, got "
                f"{describe(kwargs[name])}; use attn_implementation='eager'"
            )


def _suits_flash(query: Tensor, kwargs: dict[str, Any]) -> bool:
    """The flash kernels take padding as a mask of the keys, but not as segment ids. They copy the
    keys, which is not worth it for one query."""
    has_more = any(kwargs.get(name) is not None for name in ("position_bias", "cu_seq_lens_q"))
    return attention_dtype(query) in HALF_TYPES and not has_more and query.shape[2] != 1


def _is_causal(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    is_causal = kwargs.get("is_causal")
    return getattr(module, "is_causal", False) if is_causal is None else is_causal


def _window_of_layer(module: nn.Module, length: int, kwargs: dict[str, Any]) -> tuple[int, int]:
    """One packed mask goes to every layer, whatever its kind."""
    config: Any = getattr(module, "config", None)
    layer_types, index = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    for name, layer_type in (
        ("sliding_window", "sliding_attention"),
        ("attention_chunk_size", "chunked_attention"),
    ):
        size = getattr(config, name, None)
        applies = not layer_types or layer_type in (
            layer_types if index is None else layer_types[index : index + 1]
        )
        if name not in kwargs and size and applies and size < length:
            raise NotImplementedError(
                f"packed_attention_mask cannot follow config.{name}={size}, which "
                f"{type(module).__name__} does not pass on; give the model position_ids and "
                "use_cache=False, and no attention_mask"
            )
    window = kwargs.get("sliding_window")
    reach = UNBOUNDED if window is None else window - 1
    return reach, 0 if _is_causal(module, kwargs) else reach


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype is torch.bool else bias + mask
