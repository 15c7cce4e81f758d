"""Has a simulated device opt in to the probe, and plants faults in its kernels."""

import os
import warnings
from contextlib import contextmanager
from functools import wraps
from unittest import mock

import torch

from flash_attn_func._backends import selection
from flash_attn_func._backends.probe import verdicts

from .tools import qkv


@contextmanager
def probing():
    """As on a GPU in a new process. Yields the warnings that are given inside."""
    with (
        mock.patch.dict(os.environ, {verdicts.VARIABLE: "1"}),
        mock.patch.multiple(verdicts, DEVICES={"cpu", "cuda"}, outcomes={}, failures={}),
        mock.patch.multiple(verdicts, by_family={}, warned=set()),
        mock.patch.multiple(selection, WARN_WHEN_TILED={"cpu", "cuda"}, _warned=set()),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "flash_attn_func")
        yield caught


@contextmanager
def tf32():
    """Allows TF32 on a GPU, and leaves the CPU's products alone."""
    matmul = torch.backends.cuda.matmul
    name, value = (
        ("fp32_precision", "tf32") if hasattr(matmul, "fp32_precision") else ("allow_tf32", True)
    )
    before = getattr(matmul, name)
    setattr(matmul, name, value)
    try:
        yield
    finally:
        setattr(matmul, name, before)


def planted(module, name, fault):
    """Passes a simulated kernel's results through `fault`."""
    kernel = getattr(module, name)
    faulty = wraps(kernel)(lambda *args, **keywords: fault(*kernel(*args, **keywords)))
    return mock.patch.object(module, name, faulty)


def trusting(name, reason):
    """Makes a back end accept what it declines with these words."""
    backend = selection.load(name)
    declines = backend.declines

    def unaware(problem):
        given = declines(problem)
        return None if given and reason in given else given

    return mock.patch.object(backend, "declines", unaware)


def halves(*lengths, **options):
    return qkv(*lengths, dim=16, dtype=torch.bfloat16, **options)


def only_warning(caught):
    (warning,) = caught
    return str(warning.message)


def assert_all_passed():
    assert verdicts.outcomes
    assert not {reason for reason in verdicts.outcomes.values() if reason}
