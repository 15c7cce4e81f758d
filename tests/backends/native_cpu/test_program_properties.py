"""Random programs under random stacks of transforms, and what a program does at hidden pairs."""

import pytest
import torch
from hypothesis import given, settings

import flash_attn_func as fa

from ...support import hidden_pairs
from ...support.compare import check
from ...support.programs import program_cases, stacks, transformed
from ...support.tools import assert_like_reference, qkv, randn

pytestmark = pytest.mark.usefixtures("nan_allocations")


# Each example compiles a library for each of its passes.
@settings(max_examples=max(20, settings().max_examples // 8))
@given(case=program_cases(dtypes=(torch.float64, torch.float32), max_length=150), stack=stacks(3))
def test_random_programs(case, stack):
    check(case, transformed(stack), "native_cpu")


@pytest.mark.parametrize("way", hidden_pairs.WAYS_TO_HIDE)
def test_hidden_pairs_do_not_matter(way):
    hidden_pairs.assert_hidden_pairs_do_not_matter("native_cpu", way)


def test_rows_without_a_key_give_zeros():
    hidden_pairs.assert_rows_without_a_key_give_zeros("native_cpu")


@pytest.mark.parametrize("name", hidden_pairs.BAD_AT_ONE_PAIR)
def test_a_bad_index_is_an_error(name):
    hidden_pairs.assert_bad_index_is_an_error("native_cpu", name)


def test_a_long_sum_is_accurate():
    hidden_pairs.assert_a_long_sum_is_accurate("native_cpu")


@pytest.mark.parametrize(
    ("score_mod", "backend"),
    [
        (lambda s, h, i, j, t: s.masked_fill(j > i, -torch.inf) + t[h, i - j], "native_cpu"),
        (lambda s, h, i, j, t: torch.where(s > 0, s, s * t[h, 0]), "native_cpu"),
        (lambda s, h, i, j, t: s + t[h, (s > 0).long()], None),
    ],
)
def test_a_load_that_meets_a_choice_by_the_score(score_mod, backend):
    tensors, table = qkv(), randn(4, 6)

    def compute(module):
        return module.flash_attn_func(
            *tensors, score_mod=lambda s, b, h, i, j: score_mod(s, h, i, j, table)
        )

    with fa.use_backend(backend):
        assert_like_reference(compute)


def test_a_tangent_in_another_dtype_than_its_table():
    tensors, table = qkv(dtype=torch.float32), torch.randn(6)

    def attend(table):
        return fa.flash_attn_func(*tensors, score_mod=lambda s, b, h, i, j: s + table[j])

    with fa.use_backend("native_cpu"):
        narrow = table.bfloat16()
        found = torch.func.jvp(attend, (narrow,), (table,))
        expected = torch.func.jvp(attend, (narrow.float(),), (table.double(),))
    torch.testing.assert_close(found, expected)
