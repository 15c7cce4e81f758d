"""The attention function that transformers calls in each layer."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._api.flash import flash_attn_func
from ..._api.weights import attention_weights
from ..._compat.context_parallel import WholeSequence
from ..._interface.scalars import describe
from ..._problem import UNBOUNDED
from ..._torch_internals import never_compiled
from ..._torch_internals.context_parallel import is_context_parallel
from .compact_mask import decode, is_compact
from .continuous_batching import attend_to_requests
from .packing import Texts, split, texts_at_offsets

_CAPTURING_MODULE = "transformers.utils.output_capturing"
_LAYER_TYPES = {"sliding_window": "sliding_attention", "attention_chunk_size": "chunked_attention"}
_UNSUPPORTED = "sinks", "block_table", "k_cache", "v_cache"
_SPARSE_KEYS = "indices", "block_indices"
_REFUSED = _UNSUPPORTED + _SPARSE_KEYS  # no frozenset, on which Dynamo 2.6 cannot guard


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
    if any(name in kwargs for name in _REFUSED):
        _refuse_what_would_be_ignored(attention_mask, kwargs)
    dropout = dropout if module.training else 0.0
    if attention_mask is None and "read_index" in kwargs:  # a step of generate_batch
        window = kwargs.get("sliding_window") or _configured_size(module, "sliding_window")
        return attend_to_requests(query, key, value, dropout, scaling, window, kwargs), None
    (batch_q, _, length_q, _), (batch, _, length_k, _) = query.shape, key.shape
    attend: Any = flash_attn_func
    if is_context_parallel():
        _refuse_what_one_rank_cannot_give(module, kwargs)
        attend, attention_mask, length_q, length_k = _across_ranks(
            attention_mask, length_q, length_k
        )
    if batch_q != batch and batch_q == 1:  # learned, shared by the batch
        query = query.expand(batch, -1, -1, -1)

    options: dict[str, Any]
    if attention_mask is None:
        options = {"window_size": _window(module, kwargs)}
    elif is_compact(attention_mask):
        # Joined to a position bias, a mask of the keys would copy that bias for each batch row.
        padding_as_mask = kwargs.get("position_bias") is kwargs.get("cu_seq_lens_q") is None
        options = decode(attention_mask, length_q, length_k, padding_as_mask)
        if "window_size" not in options:
            _refuse_hidden_windows(module, length_k, kwargs)
            options["window_size"] = _window(module, kwargs)
    else:
        options = {"attn_mask": attention_mask, "window_size": (UNBOUNDED, UNBOUNDED)}
    if kwargs.get("cu_seq_lens_q") is not None:
        texts = _texts(attention_mask, options, kwargs, query, key)
        if texts is not None:
            options |= split(options, texts, _configured_size(module, "attention_chunk_size"))
    if kwargs.get("position_bias") is not None:
        options["attn_mask"] = _with_bias(options.get("attn_mask"), kwargs["position_bias"])

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options["softmax_scale"] = scaling
    options["softcap"], options["sinks"] = kwargs.get("softcap") or 0.0, kwargs.get("s_aux")
    if _wants_weights(module, kwargs):
        # Attribution methods differentiate in the weights, so the output must be made from them.
        weights = torch.nn.functional.dropout(attention_weights(q, k, **options), dropout)
        groups = value.shape[1], weights.shape[1] // value.shape[1]
        out = weights.reshape(weights.shape[0], *groups, *weights.shape[2:]) @ value.unsqueeze(2)
        return out.flatten(1, 2).transpose(1, 2).contiguous(), weights
    deterministic = kwargs.get("deterministic") or False
    out = attend(q, k, v, dropout_p=dropout, deterministic=deterministic, **options)
    return out.contiguous(), None


def _refuse_what_one_rank_cannot_give(module: nn.Module, kwargs: dict[str, Any]) -> None:
    given = [name for name in ("cu_seq_lens_q", "position_bias") if kwargs.get(name) is not None]
    if given or _wants_weights(module, kwargs):
        raise NotImplementedError(
            f"func_attention does not support {[*given, 'output_attentions'][0]} inside "
            "context_parallel, as it would cover only this rank's tokens"
        )


@never_compiled
def _across_ranks(
    mask: Tensor | None, queries: int, keys: int
) -> tuple[Callable[..., Tensor], Tensor | None, int, int]:
    """A function that takes the options of the whole sequence; and its mask and lengths."""
    whole = WholeSequence()
    all_queries, all_keys = whole.deals(queries, keys)

    @never_compiled
    def attend(*qkv: Tensor, **options: Any) -> Tensor:
        for name, deal in (("q_segment_ids", all_queries), ("kv_segment_ids", all_keys)):
            if name in options:
                options[name] = whole.own_slice(options[name], deal)
        return whole.attend(*qkv, **options)

    if mask is not None and not is_compact(mask):
        mask = whole.mask(mask, queries, keys)
    return attend, mask, all_queries.total, all_keys.total


def _wants_weights(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Some models, such as GPT-2, do not pass the flag on, and collect the weights by a hook."""
    if kwargs.get("output_attentions"):
        return True
    collector = getattr(sys.modules.get(_CAPTURING_MODULE), "_active_collector", None)
    collected = None if collector is None else collector.get()
    if not collected or not any("attentions" in key for key in collected):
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
    for name in _UNSUPPORTED if has_dense_mask else _UNSUPPORTED + _SPARSE_KEYS:
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f"func_attention does not support this model's {name}, got "
                f"{describe(kwargs[name])}; use attn_implementation='eager'"
            )


def _texts(
    mask: Tensor | None, options: dict[str, Any], kwargs: dict[str, Any], query: Tensor, key: Tensor
) -> Texts | None:
    if mask is None and options["window_size"][1] == 0 and query.shape[2] != key.shape[2]:
        raise NotImplementedError(
            "func_attention does not support cu_seq_lens_q over a paged cache, got "
            f"{query.shape[2]} queries, {key.shape[2]} keys and no mask; use generate()"
        )
    return texts_at_offsets(options, kwargs, query, key)


def _window(module: nn.Module, kwargs: dict[str, Any]) -> tuple[int, int]:
    """An int counts the query's own key. A pair is flash-attn's window_size."""
    window: Any = kwargs.get("sliding_window")
    if window is None:
        left = right = UNBOUNDED
    elif isinstance(window, (tuple, list)) and len(window) == 2:
        left, right = window
    elif isinstance(window, int):
        left = right = max(window - 1, UNBOUNDED)
    else:
        raise ValueError(f"sliding_window must be an int or a pair, got {window!r}")
    is_causal = kwargs.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    return left, 0 if is_causal else right


def _configured_size(module: nn.Module, name: str) -> int | None:
    """The window or the chunk size that the config gives this layer."""
    config: Any = getattr(module, "config", None)
    layer_types, index = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    applies = not layer_types or _LAYER_TYPES[name] in (
        layer_types if index is None else layer_types[index : index + 1]
    )
    return (getattr(config, name, None) or None) if applies else None


def _refuse_hidden_windows(module: nn.Module, length: int, kwargs: dict[str, Any]) -> None:
    """One packed mask goes to every layer, whatever its kind."""
    for name in _LAYER_TYPES:
        size = _configured_size(module, name)
        if name not in kwargs and size is not None and size < length:
            raise NotImplementedError(
                f"packed_attention_mask cannot follow config.{name}={size}, which "
                f"{type(module).__name__} does not pass on; give the model position_ids and no "
                "attention_mask"
            )


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype is torch.bool else bias + mask
