"""Small inputs and observers for example-based tests."""

import subprocess
import sys
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flash_attn_func as fa
from flash_attn_func._core.operators import OPERATORS, decode
from flash_attn_func._problem import terms_of

from .forking import ROOT as ROOT
from .forking import script_environment


def randn(*shape, dtype=torch.float64, **options):
    return torch.randn(shape, dtype=dtype, **options)


def qkv(length_q=6, length_k=None, *, batch=2, heads=4, kv_heads=2, dim=4, **options):
    """Dense q, k and v, or packed ones if `batch` is None."""
    lead = () if batch is None else (batch,)
    length_k = length_q if length_k is None else length_k
    k, v = (randn(*lead, length_k, kv_heads, dim, **options) for _ in range(2))
    return randn(*lead, length_q, heads, dim, **options), k, v


def assert_like_reference(compute, **tolerances):
    """`compute` takes the package or the reference module."""
    torch.testing.assert_close(compute(fa), compute(fa.reference), **tolerances)


class Calls(TorchDispatchMode):
    """Counts the passes that reach our operators by kind, and keeps the last of each kind.

    One that returns several terms counts as a pass for each.
    """

    def __init__(self):
        super().__init__()
        self.counts, self.problems, self.operators = Counter(), {}, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in OPERATORS:
            problem = decode(args)
            self.operators[problem.kind + "+" * len(problem.earlier_terms)] = func, args
            for term in terms_of(problem):
                self.counts[term.problem.kind] += 1
                self.problems[term.problem.kind] = term.problem
        elif func.namespace == "flash_attn_func":
            self.counts[func.overloadpacket.__name__] += 1
            self.operators[func.overloadpacket.__name__] = func, args
        return func(*args, **(kwargs or {}))


def run_python(*arguments, cwd=None):
    """Run a fresh interpreter that can import the package, and return what it prints."""
    environment = script_environment()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
