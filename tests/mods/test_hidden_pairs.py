import pytest

from ..support import hidden_pairs


@pytest.mark.parametrize("way", hidden_pairs.WAYS_TO_HIDE)
def test_hidden_pairs_do_not_matter(way):
    hidden_pairs.assert_hidden_pairs_do_not_matter("tiled", way)


def test_rows_without_a_key_give_zeros():
    hidden_pairs.assert_rows_without_a_key_give_zeros("tiled")


@pytest.mark.parametrize("name", hidden_pairs.BAD_AT_ONE_PAIR)
def test_a_bad_index_is_an_error(name):
    hidden_pairs.assert_bad_index_is_an_error("tiled", name)


def test_a_long_sum_is_accurate():
    hidden_pairs.assert_a_long_sum_is_accurate("tiled")
