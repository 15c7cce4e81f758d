"""Every operation of a score or mask function keeps its meaning in onnxruntime."""

import pytest
import torch
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._mods.program import OPERATIONS
from flash_attn_func._mods.program.graph import result_kind
from flash_attn_func._tracing.onnx.spellings import meaning

from .exporting import EXPORTERS, exported

# onnxruntime refuses to load a graph with one of these.
NOT_IN_RUNTIME = [(op, ("double",)) for op in ("atan", "erf")]
CASES = [
    (op, kinds)
    for op, operation in OPERATIONS.items()
    for kinds in operation.signatures
    if (op, kinds) not in NOT_IN_RUNTIME
]
ONLY_WITH_DYNAMO = [(op, ("int", "int")) for op in ("and", "or", "xor")]
DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32, "double": torch.float64}
FLOATS = [
    -torch.inf,
    -200,
    -7.5,
    -2,
    -1,
    -0.5,
    -1e-9,
    0,
    1e-6,
    0.3,
    1,
    2.5,
    3,
    90,
    torch.inf,
    torch.nan,
]
INTEGERS = [
    -(2**62) - 3,
    -(2**31) - 1,
    -65,
    -7,
    -2,
    -1,
    0,
    1,
    2,
    5,
    31,
    62,
    63,
    64,
    2**31 + 5,
    2**61 + 1,
]


def operands():
    """Every pair of the values, and a third operand for `where`."""
    values = {"bool": [False, True] * 8, "int": INTEGERS, "float": FLOATS, "double": FLOATS}
    tensors = {}
    for kind, dtype in DTYPES.items():
        line = torch.tensor(values[kind], dtype=dtype)
        first, second = torch.cartesian_prod(line, line).T.contiguous()
        tensors |= {f"{kind}0": first, f"{kind}1": second, f"{kind}2": second.roll(3)}
    return tensors


def applied(function, op, kinds, tensors):
    result = function(*(tensors[f"{kind}{position}"] for position, kind in enumerate(kinds)))
    return result.to(DTYPES[result_kind(op, kinds)])


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_every_operation(exporter):
    cases = [case for case in CASES if exporter == "dynamo" or case not in ONLY_WITH_DYNAMO]

    def every_operation(tensors):
        return [applied(meaning(op, result_kind(op, k)), op, k, tensors) for op, k in cases]

    tensors, wrong = operands(), {}
    results = exported(exporter, every_operation, tensors)(tensors)
    for (op, kinds), found in zip(cases, results, strict=True):
        expected = applied(OPERATIONS[op].meaning, op, kinds, tensors)
        if op == "to_int" and kinds != ("bool",):  # no int holds an infinity
            found, expected = (x[tensors["float0"].isfinite()] for x in (found, expected))
        try:
            assert_close(found, expected, equal_nan=True)
        except AssertionError as error:
            wrong[op, kinds] = str(error)
    assert not wrong, list(wrong)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_numbers_beside_float64_keep_their_digits(exporter):
    times = 1.7e9 + 5 * torch.arange(8, dtype=torch.float64)

    def attend(tensors):
        q, times = tensors["q"], tensors["times"]
        return [
            fa.flash_attn_func(
                *(q, q, q),
                score_mod=lambda score, b, h, i, j: score + (times[j] * 0.1).sin(),
                mask_mod=lambda b, h, i, j: times[j] <= 1.7e9 + 17.5,
            )
        ]

    tensors = {"q": torch.randn(1, 8, 1, 4), "times": times}
    assert_close(list(exported(exporter, attend, tensors)(tensors)), attend(tensors))
