"""The Triton back end keeps the promises of `protocol.Backend`."""

import pytest

from ...support.conformance import FEATURES, assert_conforms, assert_declines_the_unknown


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_is_computed_or_declined(device, feature):
    assert_conforms("triton", feature, device)


def test_what_it_has_never_heard_of_is_declined(device):
    assert_declines_the_unknown("triton", device)
