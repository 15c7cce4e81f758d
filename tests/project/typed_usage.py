"""User code for mypy to check. A `type: ignore` marks a call that it must refuse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import assert_type

import flash_attn_func as fa
from flash_attn_func import bert_padding, flash_attn_interface
from flash_attn_func.distributed import sequence_parallel_attn_func

Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]


def dense(x: Tensor, flag: bool) -> None:
    attend = fa.flash_attn_func
    assert_type(attend(x, x, x), Tensor)
    assert_type(attend(q=x, k=x, v=x, causal=flag, return_lse=False), Tensor)
    assert_type(attend(x, x, x, 0.1, return_lse=True), Pair)
    assert_type(attend(x, x, x, return_attn_probs=True, sinks=x), Triple)
    assert_type(attend(x, x, x, 0.0, None, True), Tensor)
    assert_type(attend(x, x, x, 0.0, None, True, (8, 0), return_lse=True), Pair)
    assert_type(attend(x, x, x, 0.0, None, True, (-1, -1), 0.0, None, True, False), Tensor | Any)
    assert_type(attend(x, x, x, 0.0, None, True, (-1, -1), 0.0, None, False, True), Tensor | Any)
    assert_type(attend(x, x, x, return_lse=flag), Tensor | Pair)
    assert_type(attend(x, x, x, return_attn_probs=flag), Tensor | Triple)
    assert_type(attend(x, x, x, return_attn_probs=flag, return_lse=flag), Tensor | Pair | Triple)
    attend(x, x, x, casual=True)  # type: ignore[call-arg]
    attend(x, x, return_lse=True)  # type: ignore[call-arg]
    attend(x, x, x, dropout_p="0.1")  # type: ignore[arg-type]
    attend(x, x, x, return_softmax_lse=True)  # type: ignore[call-arg]
    attend(x, x, x, "0.1", return_lse=True)  # type: ignore[arg-type]


def the_others(x: Tensor, flag: bool) -> None:
    assert_type(fa.flash_attn_kvpacked_func(x, x, return_lse=True), Pair)
    assert_type(fa.flash_attn_qkvpacked_func(x), Tensor)
    assert_type(fa.flash_attn_varlen_func(x, x, x, x, x, 5, 5, block_table=x), Tensor)
    assert_type(fa.flash_attn_varlen_kvpacked_func(x, x, x, x, 5, 5, return_lse=True), Pair)
    assert_type(fa.flash_attn_varlen_qkvpacked_func(x, x, 5, return_attn_probs=True), Triple)
    assert_type(fa.flash_attn_with_kvcache(x, x, x, cache_seqlens=3), Tensor)
    assert_type(fa.flash_attn_with_kvcache(x, x, x, return_softmax_lse=True), Pair)
    assert_type(fa.flash_attn_with_kvcache(x, x, x, return_softmax_lse=flag), Tensor | Pair)
    assert_type(sequence_parallel_attn_func(x, x, x, group=None), Tensor)
    assert_type(sequence_parallel_attn_func(x, x, x, return_lse=True, check_ranks=flag), Pair)
    assert_type(flash_attn_interface.flash_attn_func(x, x, x), Tensor)
    assert_type(fa.scaled_dot_product_attention(x, x, x), Tensor)
    assert_type(fa.merge_attention([x], [x]), Pair)
    assert_type(bert_padding.unpad_input(x, x), tuple[Tensor, Tensor, Tensor, int, Tensor])


def as_values(x: Tensor) -> None:
    assert_type(fa.flash_attn_func.__name__, str)
    partial(fa.flash_attn_func, causal=True)(x, x, x)
    torch.compile(fa.flash_attn_func)(x, x, x)
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] = fa.flash_attn_func
    attend(x, x, x)
