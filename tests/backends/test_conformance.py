"""Every back end keeps the promises of `protocol.Backend`.

Triton joins from tests/backends/triton, since it needs a process of its own.
"""

from contextlib import nullcontext

import pytest

from flash_attn_func._backends import registry

from ..simulators import ALL_VENDORS, simulated_gpu
from ..support.conformance import FEATURES, assert_conforms, assert_declines_the_unknown

pytestmark = pytest.mark.usefixtures("nan_allocations")
IN_THIS_PROCESS = [name for name in registry.NAMES if name != "triton"]


def usable(name):
    return simulated_gpu(name) if name in ALL_VENDORS else nullcontext()


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", IN_THIS_PROCESS)
def test_a_feature_is_computed_or_declined(name, feature):
    with usable(name):
        assert_conforms(name, feature, "cpu")


@pytest.mark.parametrize("name", IN_THIS_PROCESS)
def test_what_it_has_never_heard_of_is_declined(name):
    with usable(name):
        assert_declines_the_unknown(name, "cpu")
