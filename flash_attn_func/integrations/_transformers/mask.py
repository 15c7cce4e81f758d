"""The mask function that transformers calls once for each kind of layer."""

from __future__ import annotations

import inspect
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from ..._compat.context_parallel import WholeSequence
from ..._problem import UNBOUNDED
from ..._torch_internals import never_compiled
from ..._torch_internals.context_parallel import is_context_parallel
from ..._torch_internals.tracers import is_readable
from .compact_mask import encode, is_compact
from .mask_pattern import MaskFunction, Pattern, read_pattern
from .packing import split_segments
from .positions import flattened_texts, with_packing

_MODELS_THAT_EDIT_THE_MASK = ("deepseek_v4", "doge")


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Tensor | None:
    """The offsets are the positions of the first query and key; `attention_mask` marks padding."""
    build = _build_for_all_ranks if is_context_parallel() else _build
    shape = batch_size, q_length, kv_length
    return build(shape, q_offset, kv_offset, mask_function, attention_mask, device, kwargs)


@never_compiled
def _build_for_all_ranks(
    shape: tuple[int, int, int],
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: MaskFunction,
    attention_mask: Tensor | None,
    device: torch.device | str,
    kwargs: dict[str, Any],
) -> Tensor | None:
    """A compact mask covers the whole sequence, and an ordinary one this rank's keys."""
    whole, (batch, queries, keys) = WholeSequence(), shape
    is_causal = "allow_is_bidirectional_skip" not in kwargs
    if is_causal and _counts_its_own_positions(kwargs.get("config")):
        raise NotImplementedError(
            f"inside context_parallel, a {kwargs['config'].model_type} model would count each "
            "rank's tokens from 0, as it takes no position_ids"
        )
    if attention_mask is not None:
        if attention_mask.shape[-1] != (queries if is_causal else keys):
            raise ValueError(
                f"attention_mask must be among the buffers of context_parallel, got "
                f"{attention_mask.shape[-1]} positions for this rank's {queries} tokens"
            )
        attention_mask = whole.gather(attention_mask, -1)
    if q_offset != 0 or kv_offset != 0 or (is_causal and queries != keys):
        raise NotImplementedError(
            "func_attention does not support a static or filled cache inside context_parallel"
        )
    all_queries, all_keys = whole.deals(queries, keys)
    shape = batch, all_queries.total, all_keys.total
    mask = _build(shape, 0, 0, with_packing(mask_function, batch), attention_mask, device, kwargs)
    return mask if mask is None or is_compact(mask) else whole.own_slice(mask, all_keys)


def _build(
    shape: tuple[int, int, int],
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: MaskFunction,
    attention_mask: Tensor | None,
    device: torch.device | str,
    kwargs: dict[str, Any],
) -> Tensor | None:
    (batch_size, q_length, kv_length), pattern = shape, None
    # `use_vmap` marks an overlay written by the caller.
    if not kwargs.get("use_vmap") and not _reads_the_mask_itself(kwargs.get("config")):
        rows = torch.arange(batch_size, device=device)
        keys = torch.arange(kv_length, device=device) + kv_offset
        pattern = read_pattern(mask_function, kwargs.get("local_size"), rows, keys)
    # Of transformers' creators, only the bidirectional ones say whether their mask may be skipped.
    is_causal = "allow_is_bidirectional_skip" not in kwargs
    texts = flattened_texts(kwargs.get("config"), is_causal, shape, q_offset)
    if texts is not None:  # a static cache has room for more keys
        places = torch.arange(kv_offset + kv_length, device=device).clamp(max=q_length - 1)
        texts = texts.to(device)[:, places]
        in_one_text = masking_utils.packed_sequence_mask_function(texts)
        mask_function = masking_utils.and_masks(mask_function, in_one_text)
        if pattern is not None:
            pattern = _cut(pattern, texts[:, kv_offset:], kwargs.get("local_size"))
    # Segments are known at the keys' positions only, and causal queries lie among those.
    if pattern is None or (
        pattern.segments is not None and pattern.right != 0 and q_length != kv_length
    ):
        if is_context_parallel():
            raise NotImplementedError(
                "inside context_parallel, func_attention supports only causal, bidirectional, "
                "sliding-window and chunked masks, and this model builds another kind"
            )
        kwargs["allow_is_bidirectional_skip"] = False
        return masking_utils.eager_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,  # type: ignore[arg-type]
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            device=device,
            **kwargs,
        )

    padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    real = None if padded is None else padded[:, keys].bool()
    banded = pattern.left != UNBOUNDED or pattern.right != UNBOUNDED
    if not banded and pattern.segments is None:
        if kwargs.get("allow_is_bidirectional_skip") and not _may_have_padding(real):
            return None
        if real is not None:
            return _ordinary_mask(real, kwargs.get("config"), kwargs.get("dtype"))
    real = real if _may_have_padding(real) else None

    first_query = q_offset - kv_offset  # as an index of the keys
    segments = None
    if pattern.segments is not None or real is not None:
        q_ids = kv_ids = keys.new_zeros(())
        if pattern.segments is not None:
            kv_ids = pattern.segments
            q_ids = kv_ids[:, torch.arange(q_length, device=device) + first_query]
        segments = q_ids, kv_ids if real is None else torch.where(real, kv_ids, -1)
    offset = None
    if banded and (isinstance(first_query, Tensor) or first_query != kv_length - q_length):
        offset = keys.new_zeros(()) + first_query
    only_padding = pattern.segments is None
    return encode(shape, device, (pattern.left, pattern.right), segments, offset, only_padding)


def _cut(pattern: Pattern, texts: Tensor, local_size: int | None) -> Pattern:
    if pattern.segments is not None:
        chunk_size = local_size if pattern.left == UNBOUNDED else None
        texts = split_segments(pattern.segments, texts, texts.amax() + 1, chunk_size)
    return Pattern(pattern.left, pattern.right, texts)


def _may_have_padding(real: Tensor | None) -> bool:
    """Only on the CPU can that be read without waiting."""
    return real is not None and not (real.is_cpu and is_readable(real) and real.all())


def _ordinary_mask(real: Tensor, config: Any, dtype: torch.dtype | None) -> Tensor:
    """Additive, for a model that may add a bias to it."""
    if config is not None and _leaves_the_mask_alone(config.__module__, type(config).__name__):
        return real[:, None, None]
    zero = torch.zeros((), dtype=dtype, device=real.device)
    return torch.where(real, zero, -torch.inf)[:, None, None]


@torch.compiler.assume_constant_result
def _leaves_the_mask_alone(config_module: str, config_class: str) -> bool:
    """A model that supports SDPA and flash-attn gets bool masks from those, so it adds none."""
    models = _models_of(config_module, config_class)
    return bool(models) and all(m._supports_sdpa and m._supports_flash_attn for m in models)


def _counts_its_own_positions(config: Any) -> bool:
    models = [] if config is None else _models_of(config.__module__, type(config).__name__)
    return bool(models) and not any(
        "position_ids" in inspect.signature(model.forward).parameters for model in models
    )


def _models_of(config_module: str, config_class: str) -> list[type[PreTrainedModel]]:
    return [
        model
        for model in getattr(_modeling_module(config_module), "__dict__", {}).values()
        if isinstance(model, type)
        and issubclass(model, PreTrainedModel)
        and getattr(model.config_class, "__name__", None) == config_class
    ]


def _modeling_module(config_module: str) -> ModuleType | None:
    return sys.modules.get(config_module.replace(".configuration_", ".modeling_"))


def _reads_the_mask_itself(config: Any) -> bool:
    """A model with attention code of its own accepts any attn_implementation, and ignores it."""
    if config is None:
        return False
    if config.model_type in _MODELS_THAT_EDIT_THE_MASK:
        return True
    modeling = _modeling_module(config.__module__)
    return (
        modeling is not None
        and ".modeling_" in modeling.__name__
        and not hasattr(modeling, "ALL_ATTENTION_FUNCTIONS")
    )
