"""Turns Triton's fused passes off, so that the passes which they replace can be measured."""

from contextlib import contextmanager
from unittest import mock

from flash_attn_func._backends.triton import fusing


@contextmanager
def unfused():
    """Also a decorator."""
    with mock.patch.object(fusing, "declines", return_value="it is told not to fuse"):
        yield
