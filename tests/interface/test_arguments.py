"""Untidy arguments give the tidy result, and bad ones an error that names them."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func import flash_attn_3_interface as fa3
from flash_attn_func.flash_attn_interface import _flash_attn_forward

from ..support.tools import Calls, qkv, randn

SLOPES = torch.tensor([0.5, 0.25, 0.125, 1.0], dtype=torch.float64)
IDS = torch.tensor([[0, 0, 0, 1, 1, 1]] * 2)
OFFSETS = torch.tensor([0, 3, 8], dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "written", "tidy"),
    [
        ("window_size", [2, 1], (2, 1)),
        ("window_size", torch.tensor([2, 1]), (2, 1)),
        ("window_size", np.array([2, 1]), (2, 1)),
        ("window_size", (2.0, np.int64(1)), (2, 1)),
        ("window_size", None, (-1, -1)),
        ("window_size", (None, None), (-1, -1)),
        ("window_size", (float("inf"), 2**70), (-1, -1)),
        ("window_size", (None, 0), (-1, 0)),
        ("window_size", (-5, 0), (-1, 0)),
        ("softcap", None, 0.0),
        ("softcap", 2, 2.0),
        ("softcap", float("inf"), 0.0),
        ("softcap", torch.tensor(2.0), 2.0),
        ("dropout_p", 0, 0.0),
        ("causal", 1, True),
        ("causal", np.True_, True),
        ("causal", None, False),
        ("softmax_scale", np.float32(0.5), 0.5),
        ("softmax_scale", torch.tensor([0.25]), 0.25),
        ("softmax_scale", 1, 1.0),
        ("alibi_slopes", SLOPES.bfloat16(), SLOPES),
        ("alibi_slopes", SLOPES.tolist(), SLOPES),
        ("alibi_slopes", SLOPES.numpy(), SLOPES),
        ("alibi_slopes", SLOPES[None], SLOPES),
        ("sinks", SLOPES.half(), SLOPES),
        ("q_segment_ids", IDS.to(torch.uint8), IDS),
        ("q_segment_ids", IDS[0].tolist(), IDS),
        ("q_segment_ids", IDS + 2**40, IDS),
        ("q_offset", np.int32(2), 2),
        ("q_offset", torch.tensor(2, dtype=torch.int32), 2),
        ("q_offset", [2, 2], 2),
        ("attn_mask", torch.ones(6, 6).tril().log().half(), torch.ones(6, 6).tril().bool()),
        ("attn_mask", torch.tensor(True), None),
    ],
)
def test_dense_options_as_people_write_them(name, written, tidy):
    tensors, context = qkv(), {"causal": True} if name == "q_offset" else {}
    expected = fa.reference.flash_attn_func(*tensors, **context, **{name: tidy})
    assert_close(fa.flash_attn_func(*tensors, **context, **{name: written}), expected)


@pytest.mark.parametrize("longest", [5, torch.tensor(5), np.int64(5), 2**40])
@pytest.mark.parametrize(
    "offsets",
    [OFFSETS.long(), OFFSETS.tolist(), OFFSETS.numpy(), OFFSETS.repeat_interleave(2)[::2]],
)
def test_packed_arguments_as_people_write_them(offsets, longest):
    tensors = qkv(8, batch=None)
    expected = fa.reference.flash_attn_varlen_func(*tensors, OFFSETS, OFFSETS, 5, 5)
    assert_close(fa.flash_attn_varlen_func(*tensors, offsets, offsets, longest, longest), expected)


def test_a_list_of_tensors_keeps_its_gradients():
    tensors, slopes = qkv(), SLOPES.clone().requires_grad_()
    results = [fa.flash_attn_func(*tensors, alibi_slopes=s).sum() for s in (slopes, list(slopes))]
    assert_close(*(torch.autograd.grad(result, slopes) for result in results))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": randn(6, 4, 4)}, ValueError, r"q must have shape .*\(6, 4, 4\)"),
        ({"q": randn(2, 6, 4, 4).long()}, TypeError, "q must be .*int64"),
        ({"q": randn(2, 6, 3, 4)}, ValueError, "heads of q, got 2 and 3"),
        ({"q": randn(3, 6, 4, 4)}, ValueError, r"batch size.*\(3, 6, 4, 4\)"),
        ({"q": randn(2, 6, 4, 5)}, ValueError, r"head dim.*\(2, 6, 4, 5\)"),
        ({"k": None}, TypeError, "k must be a dense tensor, got NoneType"),
        ({"k": randn(2, 6, 2, 4, device="meta")}, ValueError, "k must be on q's device.*meta"),
        ({"v": randn(2, 5, 2, 4)}, ValueError, r"k and v .*\(2, 5, 2, 4\)"),
        ({"v": randn(2, 6, 2, 4).bfloat16()}, TypeError, "one dtype.*bfloat16"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p .* 1.0"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p .* -0.1"),
        ({"dropout_p": "0.1"}, TypeError, "dropout_p .* '0.1'"),
        ({"softmax_scale": float("nan")}, ValueError, "softmax_scale .* nan"),
        ({"softmax_scale": randn(4)}, ValueError, r"softmax_scale .*\(4,\)"),
        ({"softcap": -1.0}, ValueError, "softcap .* -1.0"),
        ({"softcap": torch.tensor(1.0, requires_grad=True)}, TypeError, "softcap has no deriv"),
        ({"causal": "False"}, TypeError, "causal .* 'False'"),
        ({"window_size": 256}, TypeError, "window_size .* 256"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size .* 1.5"),
        ({"alibi_slopes": randn(2)}, ValueError, r"alibi_slopes .*\(2,\)"),
        ({"alibi_slopes": randn(4, 1)}, ValueError, r"alibi_slopes .*\(4, 1\)"),
        ({"attn_mask": IDS}, TypeError, "attn_mask .*int64"),
        ({"attn_mask": randn(2, 6, 6)}, ValueError, r"attn_mask .*\(2, 6, 6\)"),
        ({"attn_mask": randn(6, device="meta")}, ValueError, "attn_mask .*meta"),
        ({"q_segment_ids": IDS.bool()}, TypeError, "q_segment_ids .*bool"),
        ({"q_segment_ids": IDS[:, :5]}, ValueError, r"q_segment_ids .*\(2, 5\)"),
        ({"kv_segment_ids": IDS}, ValueError, "needs q_segment_ids"),
        ({"q": randn(2, 1, 4, 4), "q_segment_ids": [0]}, ValueError, "kv_segment_ids is needed"),
        ({"q_offset": torch.tensor(1.0)}, TypeError, "q_offset .*float32"),
        ({"q_offset": [1, 2, 3]}, ValueError, r"q_offset .*\(3,\)"),
        ({"sinks": randn(2, 4)}, ValueError, r"sinks .*\(2, 4\)"),
        ({"return_lse": True, "return_attn_probs": True}, ValueError, "return_lse.*attn_probs"),
    ],
)
def test_bad_dense_arguments(changes, error, message):
    with Calls() as calls, pytest.raises(error, match=message):
        fa.flash_attn_func(**dict(zip("qkv", qkv(), strict=True)) | changes)
    assert not calls.counts


PAGED = {"k": randn(3, 8, 2, 4), "v": randn(3, 8, 2, 4)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cu_seqlens_q": [0, 6, 4]}, ValueError, r"cu_seqlens_q .*\[0, 6, 4\]"),
        ({"cu_seqlens_k": [2, 5, 8]}, ValueError, r"cu_seqlens_k .*\[2, 5, 8\]"),
        ({"cu_seqlens_k": [0, 4, 20]}, ValueError, r"cu_seqlens_k .*8 tokens.*\[0, 4, 20\]"),
        ({"cu_seqlens_q": [0, 3, 2**32 + 8]}, ValueError, "cu_seqlens_q .*8 tokens"),
        ({"cu_seqlens_k": [0, 8]}, ValueError, "one length, got 3 and 2"),
        ({"cu_seqlens_q": OFFSETS.float()}, TypeError, "cu_seqlens_q .*float32"),
        ({"cu_seqlens_q": OFFSETS[None]}, ValueError, r"cu_seqlens_q .*\(1, 3\)"),
        ({"max_seqlen_q": 4}, ValueError, "max_seqlen_q .* 4 for a length of 5"),
        ({"max_seqlen_k": 0}, ValueError, "max_seqlen_k .* 0 for a length of 5"),
        ({"max_seqlen_k": -1}, ValueError, "max_seqlen_k .* -1"),
        ({"max_seqlen_q": None}, TypeError, "max_seqlen_q .* None"),
        ({"q": randn(1, 8, 4, 4)}, ValueError, r"q must have shape \(total"),
        (PAGED | {"block_table": [[0], [3]]}, ValueError, "block_table .*below 3, got 3"),
        (PAGED | {"block_table": [[0]]}, ValueError, r"block_table .*\(1, 1\)"),
        (
            PAGED | {"block_table": [[0], [1]], "cu_seqlens_k": [0, 9, 10], "max_seqlen_k": 9},
            ValueError,
            "cu_seqlens_k.*block_table.* got 9",
        ),
    ],
)
def test_bad_packed_arguments(changes, error, message):
    good = dict(zip("qkv", qkv(8, batch=None), strict=True))
    good |= {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS, "max_seqlen_q": 5, "max_seqlen_k": 5}
    with pytest.raises(error, match=message):
        fa.flash_attn_varlen_func(**good | changes)


@pytest.mark.parametrize("window", [(None, -2), (None, -1), (-1, None), (-5, 5), (3, -2)], ids=str)
def test_a_moved_diagonal_is_refused_by_every_function_with_a_window(window):
    x, tokens = randn(2, 8, 2, 4), randn(8, 2, 4)
    packed = tokens, tokens, tokens, OFFSETS, OFFSETS, 5, 5
    calls = [
        (fa.flash_attn_func, x, x, x),
        (fa.flash_attn_varlen_func, *packed),
        (fa.flash_attn_with_kvcache, x, x, x),
        (fa.attention_weights, x, x),
        (fa.explain, x, x, x),
        (fa3.flash_attn_func, x, x, x),
        (fa3.flash_attn_varlen_func, *packed),
        (partial(fa3.flash_attn_with_kvcache, attention_chunk=2), x, x, x),
    ]
    for function, *arguments in calls:
        with pytest.raises(ValueError, match=r"window_size=.* is ambiguous"):
            function(*arguments, window_size=window)
    with pytest.raises(ValueError, match=r"window_size=.* is ambiguous"):
        _flash_attn_forward(x, x, x, 0.0, None, False, *window, 0.0, None, False)


def test_causal_settles_the_right_side_of_a_window():
    tensors = qkv()
    found = fa.flash_attn_func(*tensors, causal=True, window_size=(None, -1))
    assert_close(found, fa.flash_attn_func(*tensors, causal=True))


def test_bad_packing():
    with pytest.raises(
        ValueError, match=r"qkv must have shape \(batch, seqlen, 3.*\(2, 6, 2, 4, 4\)"
    ):
        fa.flash_attn_qkvpacked_func(randn(2, 6, 2, 4, 4))


@pytest.mark.parametrize(
    "transform", [func.grad, func.jacfwd, lambda f: lambda x: func.vmap(f)(x[None])]
)
def test_a_derivative_in_softcap_is_refused_not_zero(transform):
    tensors = qkv()
    with pytest.raises(TypeError, match="softcap"):
        transform(lambda cap: fa.flash_attn_func(*tensors, softcap=cap).sum())(torch.tensor(2.0))


def test_an_outer_tangent_in_softcap_is_refused_not_zero():
    q, k, v = qkv()

    def gradient(cap):
        return func.grad(lambda q: fa.flash_attn_func(q, k, v, softcap=cap * 2).sum())(q)

    with pytest.raises(TypeError, match="softcap"):
        func.jvp(gradient, (torch.tensor(2.0),), (torch.tensor(1.0),))
