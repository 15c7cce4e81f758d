"""The overloads are up to date. `make lint` checks what they infer, in typed_usage.py."""

from . import overloads


def test_the_overloads_follow_the_signatures():
    assert overloads.PATH.read_text() == overloads.source(), "run python -m tests.project.overloads"
