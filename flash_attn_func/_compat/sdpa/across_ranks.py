"""The SDPA drop-in inside torch's `context_parallel`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._distributed.detection import is_dtensor
from ..._interface.scalars import as_bool
from ..._torch_internals import innermost
from ..._torch_internals.stack import first_argument, frames_of
from ..context_parallel import WholeSequence
from .broadcasting import result_axes

_TOKENS = 2
_TRANSFORMERS_SDPA = "transformers.integrations.sdpa_attention"


def _refuse_a_dropped_window(keys: int) -> None:
    """transformers builds no mask for a window that holds this rank's slice."""
    for frame in frames_of(_TRANSFORMERS_SDPA):
        config = getattr(first_argument(frame), "config", None)
        for name in ("sliding_window", "attention_chunk_size"):
            if 0 < (size := getattr(config, name, None) or 0) < keys:
                raise NotImplementedError(
                    f"inside context_parallel, transformers' 'sdpa' loses this model's {name} of "
                    f"{size}. Use attn_implementation='func_attention'"
                )


def attend_to_whole_sequence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | Tensor | None,
    enable_gqa: bool,
) -> Tensor:
    """torch's wrapper makes DTensors of the rank's slices. A direct call has the slices."""
    from torch.distributed.tensor import Shard

    from ..._distributed.dtensor_boundary import Boundary
    from ..._distributed.shard_plan import placements_of

    whole, by_tokens = WholeSequence(), (Shard(_TOKENS),)

    def boundary(shape: tuple[int, ...]) -> Boundary:
        return Boundary(whole.mesh, shape, by_tokens, by_tokens, by_tokens)

    def own_slice(name: str, x: Any) -> Any:
        if not is_dtensor(x):
            return x
        if placements_of(name, x, whole.mesh) != by_tokens:
            raise ValueError(
                f"inside context_parallel, {name} must be sharded along axis {_TOKENS}, "
                f"got {innermost(x).placements}"  # type: ignore[attr-defined]
            )
        return boundary(tuple(x.shape)).to_local(x)

    with whole.grid.sharing_errors(query):
        q, k, v = map(own_slice, ("query", "key", "value"), (query, key, value))
        mask = own_slice("attn_mask", mask)
        leading = result_axes(q, k, v, as_bool("enable_gqa", enable_gqa))
        if not q.dim() == k.dim() == v.dim() == 4:
            raise ValueError(
                "inside context_parallel, query, key and value must have shape (batch, heads, "
                f"length, dim), got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
            )
        if mask is None:
            _refuse_a_dropped_window(k.shape[_TOKENS] * whole.grid.size)
    if isinstance(mask, Tensor):
        mask = whole.mask(mask, q.shape[_TOKENS], k.shape[_TOKENS])
    keys_and_values = (x.expand(leading[0], -1, -1, -1).transpose(1, 2) for x in (k, v))
    out = whole.attend(
        q.expand(*leading, -1, -1).transpose(1, 2),
        *keys_and_values,
        attn_mask=mask,
        dropout_p=dropout_p,
        softmax_scale=scale,
        causal=is_causal,
        q_offset=0 if is_causal else None,
    ).transpose(1, 2)
    if not is_dtensor(query):
        return out
    return boundary((*leading, query.shape[_TOKENS], out.shape[-1])).from_local(out)
