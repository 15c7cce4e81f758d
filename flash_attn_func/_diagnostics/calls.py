"""The calls that `check` makes.

Triton compiles for each dtype, head dim and set of options, which is most of the check's time on a
GPU. So calls share those where they can, and combine options.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_BATCH, _HEADS = 2, 4
_SHORT, _LONG = 200, 277  # several tiles, the last one partial


@dataclass(frozen=True)
class Call:
    name: str
    variables: dict[str, Tensor]  # what derivatives are taken in: q, k, v and maybe options
    options: dict[str, Any] = field(default_factory=dict)
    allows_tf32: bool = False
    # Turns the variables and options into the call's arguments, as by closing functions over them.
    arguments: Callable[..., dict[str, Any]] = dict

    @property
    def dtype(self) -> torch.dtype:
        return self.variables["q"].dtype

    @property
    def lengths(self) -> str:
        """Queries and keys, in a batch row or in all the packed sequences."""
        return f"{self.variables['q'].shape[-3]}x{self.variables['k'].shape[-3]}"

    def to(self, device: torch.device) -> Call:
        def moved(values: dict[str, Any]) -> dict[str, Any]:
            return {n: x.to(device) if isinstance(x, Tensor) else x for n, x in values.items()}

        return replace(self, variables=moved(self.variables), options=moved(self.options))

    def arguments_at(self, values: Iterable[Tensor]) -> dict[str, Any]:
        return self.arguments(**dict(zip(self.variables, values, strict=True)), **self.options)

    def function(self, module: ModuleType, **more: Any) -> Callable[..., tuple[Tensor, ...]]:
        """From the variables to a tuple of outputs, with the same dropout each time."""
        packed = "cu_seqlens_q" in self.options
        attend = module.flash_attn_varlen_func if packed else module.flash_attn_func

        def outputs(*values: Tensor) -> tuple[Tensor, ...]:
            torch.manual_seed(0)
            result = attend(**self.arguments_at(values), **more)
            return result if isinstance(result, tuple) else (result,)

        return outputs


def calls(half: torch.dtype) -> list[Call]:
    """On the CPU, and the same on every run. Most use `half`.

    Kernels can agree on equal lengths and still place the diagonal differently, so each call is
    made with more keys than queries and with more queries than keys.
    """
    both_ways = zip(_calls(half, _SHORT, _LONG), _calls(half, _LONG, _SHORT), strict=True)
    return [call for pair in both_ways for call in pair]


def _calls(half: torch.dtype, queries: int, keys: int) -> list[Call]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def qkv(dtype: torch.dtype, dim: int = 64, kv_heads: int = _HEADS) -> dict[str, Tensor]:
        k, v = normal(2, _BATCH, keys, kv_heads, dim, dtype=dtype)
        return {"q": normal(_BATCH, queries, _HEADS, dim, dtype=dtype), "k": k, "v": v}

    slopes = 2.0 ** -torch.arange(3.0, 3 + _HEADS)
    bias = normal(_HEADS, queries, keys)
    packed = {name: x.flatten(0, 1) for name, x in qkv(torch.float16, 128, 2).items()}
    sequences = {
        "cu_seqlens_q": torch.tensor([0, queries - 9, queries - 9, queries, 2 * queries - 3]),
        "cu_seqlens_k": torch.tensor([0, keys, keys + 5, keys + 9, 2 * keys - 1]),
        "max_seqlen_q": queries,
        "max_seqlen_k": keys,
    }
    hiding = {
        "attn_mask": normal(_BATCH, 1, queries, keys) > -0.5,
        "q_segment_ids": (torch.arange(queries) * 3 // queries - 1).expand(_BATCH, -1),
        "kv_segment_ids": (torch.arange(keys) * 2 // keys).expand(_BATCH, -1),
        "q_offset": torch.tensor([0, keys // 7]),
        "causal": True,
    }
    left, right = _SHORT // 3, _SHORT // 20
    learned = {"attn_mask": bias.double(), "alibi_slopes": slopes.double()}
    return [
        Call("plain", qkv(half)),
        Call("causal, GQA", qkv(half, kv_heads=2), {"causal": True}),
        Call("causal, top left", qkv(half), {"causal": True, "q_offset": 0}),
        Call("causal window", qkv(half), {"window_size": (left, 0)}),
        Call("left window", qkv(half), {"window_size": (left, -1)}),
        Call("window, scale", qkv(half), {"window_size": (left, right), "softmax_scale": -0.1}),
        Call("packed, dim 128", packed, sequences),
        Call("packed, causal", packed, sequences | {"causal": True}),
        Call("softcap, ALiBi", qkv(half), {"softcap": 2.0, "alibi_slopes": slopes}),
        Call("mask", qkv(half), {"attn_mask": hiding["attn_mask"]}),
        Call("dropout", qkv(half), {"dropout_p": 0.25}),
        Call("mask, segments, offset", qkv(half), hiding),
        Call(
            "bias, sinks, lse, dim 20",
            qkv(torch.float32, 20, 1) | {"sinks": normal(_HEADS)},
            {"attn_mask": bias, "return_lse": True},
        ),
        Call("learned bias and slopes", qkv(torch.float64, 16) | learned, {"causal": True}),
    ]
