"""Random programs under random stacks of transforms, and what a program does at hidden pairs."""

import pytest
import torch
from hypothesis import given, settings

from ...support import hidden_pairs
from ...support.compare import check
from ...support.programs import program_cases, stacks, transformed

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
