import pytest

from ...support.probing import probing


@pytest.fixture
def caught():
    with probing() as warnings:
        yield warnings
