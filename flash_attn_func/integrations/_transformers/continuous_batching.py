"""`generate_batch`, whose steps are packed: each request's new tokens over its own cached keys."""

from __future__ import annotations

from functools import wraps
from typing import Any

from torch import Tensor
from transformers import generation

from ..._api.flash import flash_attn_varlen_func
from ..._problem import UNBOUNDED


def allow_continuous_batching(name: str) -> None:
    """transformers would refuse our name, or switch the model to flash-attn.

    It builds no mask for a name that it does not know, and passes offsets as it does to flash-attn.
    """
    manager: Any = getattr(generation, "ContinuousBatchingManager", None)
    switch = getattr(manager, "switch_to_cb_friendly_attn", None)
    if switch is None:
        return

    @wraps(switch)
    def switch_unless_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != name:
            switch(self, model, *args, **kwargs)
        elif not model._supports_flash_attn:  # so its layers may need a mask, or drop the offsets
            raise ValueError(
                f'attn_implementation="{name}" cannot batch {type(model).__name__} continuously, '
                'since it does not support flash attention. Load it with "sdpa", and call '
                "flash_attn_func.replace_sdpa(model)."
            )

    manager.switch_to_cb_friendly_attn = switch_unless_ours


def attend_to_requests(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    scaling: float | None,
    window: int | None,
    kwargs: dict[str, Any],
) -> Tensor:
    """The layer's cache has gathered the keys, and has put their offsets into `kwargs`."""
    if kwargs.get("position_bias") is not None or not isinstance(kwargs["cu_seq_lens_k"], Tensor):
        raise NotImplementedError(
            "func_attention does not support continuous batching in a layer that has a "
            "position_bias or does not update the paged cache; use generate()"
        )
    out = flash_attn_varlen_func(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        kwargs["cu_seq_lens_q"],
        kwargs["cu_seq_lens_k"],
        kwargs["max_length_q"],
        kwargs["max_length_k"],
        dropout_p=dropout,
        softmax_scale=scaling,
        window_size=(UNBOUNDED if window is None else window - 1, 0),
        softcap=kwargs.get("softcap") or 0.0,
        sinks=kwargs.get("s_aux"),
    )
    return out.unsqueeze(0)
