import pytest

import flash_attn_func as fa


@pytest.fixture
def _on_tiled():
    """For tests of the recording, which is the same for every back end, and needs no compile."""
    with fa.use_backend("tiled"):
        yield
