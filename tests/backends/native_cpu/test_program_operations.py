"""The C++ spelling of each operation has that operation's meaning."""

import math
from itertools import product

import pytest
import torch

from flash_attn_func._backends.native_cpu import run_native
from flash_attn_func._mods.program import OPERATIONS, dtypes_of_kinds
from flash_attn_func._mods.program.graph import result_kind
from flash_attn_func._problem import Inputs, Layout, Options, Problem, captured_name

from .every_operation import CASES, EXPECTED, errors_program

FLOATS = [0.0, 1.0, 0.5, 1.5, 2.5, 0.3, 1e-5, 3.0, 17.25, 80.1, 1e4, 2.0**23 + 1, 1e18, math.inf]
FLOATS += [-x for x in FLOATS] + [math.nan]
# No divisor is 0, which is a fault.
INTEGERS = [1, 2, 3, 7, 12, 63, 64, 65, 2**31, 2**52 - 1, 2**52 + 1, 2**53 + 1, 2**63 - 1]
INTEGERS += [-x for x in INTEGERS] + [-(2**63)]
COUNT = len(FLOATS) ** 2
ROUNDED = "power exp exp2 expm1 log log2 log10 log1p sqrt sin cos atan tanh sigmoid erf"


def _operands(firsts, seconds, dtype):
    """Every pair, and the first again for a third operand."""
    pairs = [(a, b, a) for b, a in product(seconds, firsts)]
    return torch.tensor((pairs * COUNT)[:COUNT], dtype=dtype).T


def _expected(op, kinds, operands, dtype):
    given = [operands[kind][position] for position, kind in enumerate(kinds)]
    if op in ROUNDED.split() or op == "fmod":
        given = [x.double() for x in given]
    result = OPERATIONS[op].meaning(*given)
    return result.to(dtypes_of_kinds(dtype)[result_kind(op, kinds)])


def test_in_float64():
    _check_every_operation(torch.float64)


@pytest.mark.usefixtures("at_each_width")
def test_in_float32():
    _check_every_operation(torch.float32)


def _check_every_operation(dtype):
    operands = {
        "bool": _operands([False, True], [False, True], torch.bool),
        "int": _operands([0, *INTEGERS], INTEGERS, torch.int64),
        "float": _operands(FLOATS, FLOATS, dtype),
        "double": _operands(FLOATS, FLOATS, torch.float64),
    }
    dtypes = dtypes_of_kinds(dtype)
    expected = {kind: torch.zeros(len(CASES), COUNT, dtype=dtypes[kind]) for kind in EXPECTED}
    for head, case in enumerate(CASES):
        expected.get(result_kind(*case), expected["int"])[head] = _expected(*case, operands, dtype)
    tensors = *operands.values(), *expected.values()
    captured = {captured_name(position): x[None] for position, x in enumerate(tensors)}
    q = torch.zeros(1, COUNT, len(CASES), 1, dtype=dtype)
    inputs = Inputs(q, q[:, :1], q[:, :1], captured=captured)
    problem = Problem((inputs,), Layout(), Options(program=errors_program().text()))

    # With one key, the lse is the score.
    for (op, kinds), errors in zip(CASES, run_native(problem)["lse"][0].abs(), strict=True):
        if op == "to_int" and kinds != ("bool",):
            errors = errors[operands["float"][0].isfinite()]
        precision = torch.float64 if "double" in kinds else dtype
        ulps = (1 if precision is torch.float32 else 2) * (op in ROUNDED.split())
        assert errors.max() <= ulps * torch.finfo(precision).eps, (op, kinds)
