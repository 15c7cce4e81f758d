"""What type checkers see of the functions whose flags choose between a tensor and a tuple.

Generated from their signatures by `python -m tests.project.overloads`. Do not edit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, overload

from torch import Tensor

if TYPE_CHECKING:
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

    from .._mods.callables import MaskMod, ScoreMod

Overloads = TypeVar("Overloads")


def typed_as(protocol: Callable[..., Overloads]) -> Callable[[Any], Overloads]:
    """A decorator that gives a function this type, and leaves it as it is."""
    return lambda function: function


class Function(Protocol):
    __name__: str


# fmt: off
class FlashAttnFunc(Function, Protocol):
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., *, return_attn_probs: Literal[True],
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float,
        softmax_scale: float | Tensor | None, causal: bool, window_size: tuple[int, int],
        softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
        return_attn_probs: Literal[True], attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., *, return_lse: Literal[True], score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float,
        softmax_scale: float | Tensor | None, causal: bool, window_size: tuple[int, int],
        softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
        return_attn_probs: Literal[False], attn_mask: Tensor | None, q_segment_ids: Tensor | None,
        kv_segment_ids: Tensor | None, q_offset: int | Tensor | None, sinks: Tensor | None,
        return_lse: Literal[True], score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: bool = ..., attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: bool = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: bool = ..., attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ..., return_lse: bool = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor] | tuple[Tensor, Tensor]: ...


class FlashAttnKvpackedFunc(Function, Protocol):
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., *, return_attn_probs: Literal[True],
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, dropout_p: float, softmax_scale: float | Tensor | None,
        causal: bool, window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None,
        deterministic: bool, return_attn_probs: Literal[True], attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., *, return_lse: Literal[True], score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, dropout_p: float, softmax_scale: float | Tensor | None,
        causal: bool, window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None,
        deterministic: bool, return_attn_probs: Literal[False], attn_mask: Tensor | None,
        q_segment_ids: Tensor | None, kv_segment_ids: Tensor | None, q_offset: int | Tensor | None,
        sinks: Tensor | None, return_lse: Literal[True], score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: bool = ..., attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: bool = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: bool = ..., attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ..., return_lse: bool = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor] | tuple[Tensor, Tensor]: ...


class FlashAttnQkvpackedFunc(Function, Protocol):
    @overload
    def __call__(
        self, qkv: Tensor, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
        return_attn_probs: Literal[False] = ..., attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor: ...
    @overload
    def __call__(
        self, qkv: Tensor, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ..., *,
        return_attn_probs: Literal[True], attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, dropout_p: float, softmax_scale: float | Tensor | None, causal: bool,
        window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None,
        deterministic: bool, return_attn_probs: Literal[True], attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
        return_attn_probs: Literal[False] = ..., attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ..., *,
        return_lse: Literal[True], score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, dropout_p: float, softmax_scale: float | Tensor | None, causal: bool,
        window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None,
        deterministic: bool, return_attn_probs: Literal[False], attn_mask: Tensor | None,
        q_segment_ids: Tensor | None, kv_segment_ids: Tensor | None, q_offset: int | Tensor | None,
        sinks: Tensor | None, return_lse: Literal[True], score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
        return_attn_probs: Literal[False] = ..., attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ..., return_lse: bool = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: bool = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor] | tuple[Tensor, Tensor]: ...


class FlashAttnVarlenFunc(Function, Protocol):
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        block_table: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., *, return_attn_probs: Literal[True],
        block_table: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, dropout_p: float,
        softmax_scale: float | Tensor | None, causal: bool, window_size: tuple[int, int],
        softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
        return_attn_probs: Literal[True], block_table: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        block_table: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., *, return_lse: Literal[True], score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, dropout_p: float,
        softmax_scale: float | Tensor | None, causal: bool, window_size: tuple[int, int],
        softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
        return_attn_probs: Literal[False], block_table: Tensor | None,
        q_offset: int | Tensor | None, sinks: Tensor | None, return_lse: Literal[True],
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: bool = ..., block_table: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        block_table: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: bool = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: bool = ..., block_table: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ..., return_lse: bool = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor] | tuple[Tensor, Tensor]: ...


class FlashAttnVarlenKvpackedFunc(Function, Protocol):
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
        max_seqlen_k: int, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
        return_attn_probs: Literal[False] = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
        max_seqlen_k: int, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ..., *,
        return_attn_probs: Literal[True], q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
        max_seqlen_k: int, dropout_p: float, softmax_scale: float | Tensor | None, causal: bool,
        window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None,
        deterministic: bool, return_attn_probs: Literal[True], q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
        max_seqlen_k: int, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
        return_attn_probs: Literal[False] = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., *, return_lse: Literal[True], score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
        max_seqlen_k: int, dropout_p: float, softmax_scale: float | Tensor | None, causal: bool,
        window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None,
        deterministic: bool, return_attn_probs: Literal[False], q_offset: int | Tensor | None,
        sinks: Tensor | None, return_lse: Literal[True], score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
        max_seqlen_k: int, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
        max_seqlen_k: int, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
        return_attn_probs: Literal[False] = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: bool = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
        max_seqlen_k: int, dropout_p: float = ..., softmax_scale: float | Tensor | None = ...,
        causal: bool = ..., window_size: tuple[int, int] = ..., softcap: float = ...,
        alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ..., return_lse: bool = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor] | tuple[Tensor, Tensor]: ...


class FlashAttnVarlenQkvpackedFunc(Function, Protocol):
    @overload
    def __call__(
        self, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor: ...
    @overload
    def __call__(
        self, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., *, return_attn_probs: Literal[True],
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float,
        softmax_scale: float | Tensor | None, causal: bool, window_size: tuple[int, int],
        softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
        return_attn_probs: Literal[True], q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ..., *,
        return_lse: Literal[True], score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float,
        softmax_scale: float | Tensor | None, causal: bool, window_size: tuple[int, int],
        softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
        return_attn_probs: Literal[False], q_offset: int | Tensor | None, sinks: Tensor | None,
        return_lse: Literal[True], score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: bool = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ..., return_lse: bool = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: bool = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ..., return_lse: bool = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor] | tuple[Tensor, Tensor]: ...


class FlashAttnWithKvcache(Function, Protocol):
    @overload
    def __call__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = ...,
        v: Tensor | None = ..., rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ...,
        cache_seqlens: int | Tensor | None = ..., cache_batch_idx: Tensor | None = ...,
        cache_leftpad: Tensor | None = ..., block_table: Tensor | None = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., rotary_interleaved: bool = ...,
        alibi_slopes: Tensor | None = ..., num_splits: int = ...,
        return_softmax_lse: Literal[False] = ...,
    ) -> Tensor: ...
    @overload
    def __call__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = ...,
        v: Tensor | None = ..., rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ...,
        cache_seqlens: int | Tensor | None = ..., cache_batch_idx: Tensor | None = ...,
        cache_leftpad: Tensor | None = ..., block_table: Tensor | None = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., rotary_interleaved: bool = ...,
        alibi_slopes: Tensor | None = ..., num_splits: int = ..., *,
        return_softmax_lse: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None,
        rotary_cos: Tensor | None, rotary_sin: Tensor | None, cache_seqlens: int | Tensor | None,
        cache_batch_idx: Tensor | None, cache_leftpad: Tensor | None, block_table: Tensor | None,
        softmax_scale: float | Tensor | None, causal: bool, window_size: tuple[int, int],
        softcap: float, rotary_interleaved: bool, alibi_slopes: Tensor | None, num_splits: int,
        return_softmax_lse: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = ...,
        v: Tensor | None = ..., rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ...,
        cache_seqlens: int | Tensor | None = ..., cache_batch_idx: Tensor | None = ...,
        cache_leftpad: Tensor | None = ..., block_table: Tensor | None = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., rotary_interleaved: bool = ...,
        alibi_slopes: Tensor | None = ..., num_splits: int = ..., return_softmax_lse: bool = ...,
    ) -> Tensor | tuple[Tensor, Tensor]: ...


class SequenceParallelAttnFunc(Function, Protocol):
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ..., *,
        group: dist.ProcessGroup | DeviceMesh | None = ..., check_ranks: bool = ...,
    ) -> Tensor: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., *, return_attn_probs: Literal[True],
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
        group: dist.ProcessGroup | DeviceMesh | None = ..., check_ranks: bool = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float,
        softmax_scale: float | Tensor | None, causal: bool, window_size: tuple[int, int],
        softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
        return_attn_probs: Literal[True], attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ..., *, group: dist.ProcessGroup | DeviceMesh | None = ...,
        check_ranks: bool = ...,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., *, return_lse: Literal[True], score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ..., group: dist.ProcessGroup | DeviceMesh | None = ...,
        check_ranks: bool = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float,
        softmax_scale: float | Tensor | None, causal: bool, window_size: tuple[int, int],
        softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
        return_attn_probs: Literal[False], attn_mask: Tensor | None, q_segment_ids: Tensor | None,
        kv_segment_ids: Tensor | None, q_offset: int | Tensor | None, sinks: Tensor | None,
        return_lse: Literal[True], score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
        *, group: dist.ProcessGroup | DeviceMesh | None = ..., check_ranks: bool = ...,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: bool = ..., attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ...,
        return_lse: Literal[False] = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ..., *, group: dist.ProcessGroup | DeviceMesh | None = ...,
        check_ranks: bool = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
        attn_mask: Tensor | None = ..., q_segment_ids: Tensor | None = ...,
        kv_segment_ids: Tensor | None = ..., q_offset: int | Tensor | None = ...,
        sinks: Tensor | None = ..., return_lse: bool = ..., score_mod: ScoreMod | None = ...,
        mask_mod: MaskMod | None = ..., *, group: dist.ProcessGroup | DeviceMesh | None = ...,
        check_ranks: bool = ...,
    ) -> Tensor | tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ...,
        softmax_scale: float | Tensor | None = ..., causal: bool = ...,
        window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
        deterministic: bool = ..., return_attn_probs: bool = ..., attn_mask: Tensor | None = ...,
        q_segment_ids: Tensor | None = ..., kv_segment_ids: Tensor | None = ...,
        q_offset: int | Tensor | None = ..., sinks: Tensor | None = ..., return_lse: bool = ...,
        score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ..., *,
        group: dist.ProcessGroup | DeviceMesh | None = ..., check_ranks: bool = ...,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor] | tuple[Tensor, Tensor]: ...
