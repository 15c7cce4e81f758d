"""FlashAttention-3's Python files, which flash-attn installs in a folder named hopper."""

import importlib
import sys
from functools import cache
from unittest import mock

import pytest


@cache
def hopper_module(name):
    """Imported without the binary, so its kernels cannot be called."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "padding", importlib.import_module("hopper.padding"))
        for binary in ("flash_attn_3", "flash_attn_3._C"):
            patch.setitem(sys.modules, binary, mock.Mock())
        return importlib.import_module(f"hopper.{name}")
