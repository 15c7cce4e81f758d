"""The examples in the docstrings of what code written for flash-attn calls."""

import doctest

import pytest
import torch

from flash_attn_func import flash_attn_3_interface
from flash_attn_func._functions import flash_passes
from flash_attn_func.integrations import _patch_flash_attn
from flash_attn_func.layers import rotary


@pytest.mark.parametrize(
    "module",
    [flash_attn_3_interface, flash_passes, rotary, _patch_flash_attn],
    ids=lambda module: module.__name__,
)
def test_examples_run(module):
    failed, attempted = doctest.testmod(module, extraglobs={"torch": torch})
    assert attempted
    assert not failed
