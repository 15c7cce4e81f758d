import pytest

from .ranks import Ranks


@pytest.fixture(scope="package")
def groups(tmp_path_factory):
    """Idle ranks poll, so they do not outlive these tests."""
    by_size = {size: Ranks(size, tmp_path_factory) for size in (2, 3, 4)}
    yield by_size
    for group in by_size.values():
        group.close()
