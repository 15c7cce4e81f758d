"""`attention_weights` against the reference's output for one-hot values."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import flash_attn_func as fa

from ..support.cases import ALL_FEATURES, cases
from ..support.compare import assert_accurate, curvatures, gradients
from ..support.programs import stacks, transformed
from ..support.tools import Calls, qkv, randn


def by_reference(q, k, rows=slice(None), **options):
    one_hot = torch.eye(k.shape[1], dtype=k.dtype)[None, :, None].expand(*k.shape[:3], -1)
    return fa.reference.flash_attn_func(q, k, one_hot, **options).transpose(1, 2)[:, :, rows]


@settings(max_examples=max(40, settings().max_examples // 3))
@given(
    case=cases(features=ALL_FEATURES - {"packed", "dropout", "lse"}, max_length=80),
    picks=st.lists(st.integers(-99, 99), min_size=1, max_size=5),
    stack=stacks(2),
)
def test_every_option_under_any_transform(case, picks, stack):
    case, length = replace(case, packing=""), case.lengths_q[0]
    rows = [pick % (2 * length) - length for pick in picks]

    def derivative(weights):
        def flash_attn_func(q, k, v, **options):
            return weights(q, k, rows, **options)

        return transformed(stack)(*case.bind(SimpleNamespace(flash_attn_func=flash_attn_func)))

    for pair in zip(derivative(fa.attention_weights), derivative(by_reference), strict=True):
        assert_accurate(*pair)


def modified(weights):
    def function(q, k, table):
        def score_mod(s, b, h, i, j):
            return s * (b + 1) + table[h, i - j]

        return (weights(q, k, [4, 1], score_mod=score_mod, mask_mod=lambda b, h, i, j: j != i),)

    return function


def test_score_and_mask_functions_see_each_rows_own_position():
    tensors = (*qkv()[:2], randn(4, 11))
    with fa.use_backend("tiled"):
        found = curvatures(modified(fa.attention_weights), tensors)
    assert_close(found, curvatures(modified(by_reference), tensors))


def test_compiled():
    tensors = (*qkv()[:2], randn(4, 11))
    compiled = torch.compile(modified(fa.attention_weights), backend="aot_eager", fullgraph=True)
    with fa.use_backend("tiled"):
        assert_close(gradients(compiled, tensors), gradients(modified(by_reference), tensors))


@pytest.mark.parametrize(
    ("rows", "tidy"),
    [
        (None, [0, 1, 2, 3, 4, 5]),
        (-1, [5]),
        (slice(1, None, 2), [1, 3, 5]),
        (range(2), [0, 1]),
        (torch.tensor([3, 3], dtype=torch.int32), [3, 3]),
        ([], []),
    ],
)
def test_rows_as_people_write_them(rows, tidy):
    q, k, _ = qkv()
    assert_close(
        fa.attention_weights(q, k, rows, causal=True), by_reference(q, k, tidy, causal=True)
    )


def test_a_half_type_is_rounded_once():
    q, k, _ = qkv(dtype=torch.bfloat16)
    assert_close(fa.attention_weights(q, k), by_reference(q.double(), k.double()).bfloat16())


def test_only_the_chosen_rows_reach_a_kernel():
    with Calls() as calls:
        fa.attention_weights(*qkv(50)[:2], [7], causal=True)
    assert {calls.problems[kind].q.shape[1] for kind in ("forward", "backward")} == {1}


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([6], ValueError, "rows.* below 6, got 6"),
        ([-7], ValueError, "rows.* got -7"),
        ([[0]], ValueError, r"rows must have shape \(rows,\), got \(1, 1\)"),
        ([0.5], TypeError, "rows must hold integers"),
        (torch.ones(6, dtype=torch.bool), TypeError, "rows must hold integers"),
    ],
)
def test_bad_rows(rows, error, message):
    with pytest.raises(error, match=message):
        fa.attention_weights(*qkv()[:2], rows)
