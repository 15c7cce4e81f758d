"""The operators obey torch.library's contracts, and their schemas stay compatible."""

from pathlib import Path
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from torch import func
from torch.library import opcheck
from torch.utils._pytree import tree_map_only

import flash_attn_func as fa
from flash_attn_func._core import value_checks
from flash_attn_func._core.operators import OPERATORS
from flash_attn_func._interface.arguments import packed_request
from flash_attn_func._problem import Pass

from ..support.cases import cases, offsets_of
from ..support.compare import curvatures, gradients, tangents
from ..support.tools import Calls, qkv, randn

RELEASED = (Path(__file__).parents[1] / "released_schemas.txt").read_text().splitlines()


def operator_calls(function, tensors):
    """The operator and arguments of each kind of pass in a third derivative of `function`."""
    first, third = Calls(), Calls()
    with third:
        tangents(lambda *t: curvatures(function, t), tensors)
    with first:
        curvatures(function, tensors)
        gradients(function, tensors)
    return third.operators | first.operators


@pytest.mark.parametrize(
    "kind", [*get_args(Pass), "tangent+", "curvature+", "forward with S_dmask"]
)
def test_opcheck(kind):
    def function(q, k, v, slopes):
        options = {"dropout_p": 0.3, "return_attn_probs": "S_dmask" in kind}
        lengths = offsets_of([2, 3]), offsets_of([4, 2]), 3, 4
        result = fa.flash_attn_varlen_func(q, k, v, *lengths, alibi_slopes=slopes, **options)
        return result[:1] if isinstance(result, tuple) else (result,)

    calls = operator_calls(function, (*qkv(5, 6, batch=None), randn(4)))
    operator, (operands, slots, *others) = calls[kind.split()[0]]
    leaves = [
        tensor.detach().clone().requires_grad_(slot in ("inputs.0.q", "inputs.0.v"))
        for tensor, slot in zip(operands, slots.split(), strict=True)
    ]
    assert set(opcheck(operator, (leaves, slots, *others)).values()) == {"SUCCESS"}


@settings(max_examples=settings().max_examples // 3)
@given(case=cases(dtypes=(torch.float32, torch.bfloat16), max_length=12))
def test_fakes_agree_in_shape_dtype_and_stride(case):
    def on_meta(value):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), value)

    def described(results):
        return [t is None or (t.shape, t.dtype, t.is_contiguous()) for t in results]

    for operator, arguments in operator_calls(*case.bind(fa)).values():
        real, fake = operator(*arguments), operator(*map(on_meta, arguments))
        assert (
            described(real) == described(fake)
            if operator in OPERATORS
            else real.shape == fake.shape
        )


def test_every_operator_is_listed():
    listed = {line.split("(")[0].removeprefix("flash_attn_func::") for line in RELEASED}
    registered = torch._C._dispatch_get_all_op_names()
    assert listed == {n.split("::")[1] for n in registered if n.startswith("flash_attn_func::")}


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.split("(")[0])
def test_a_schema_only_gains_trailing_arguments_with_defaults(line):
    old = torch._C.parse_schema(line)
    new = getattr(torch.ops.flash_attn_func, old.name.split("::")[1]).default._schema
    old_arguments, old_returns = str(old).split(") -> ")
    new_arguments, new_returns = str(new).split(") -> ")
    assert new_returns == old_returns
    assert f"{new_arguments},".startswith(f"{old_arguments},")
    assert all(added.has_default_value() for added in new.arguments[len(old.arguments) :])


def test_functionalize_raises():
    with pytest.raises(RuntimeError, match="Functionalize"):
        func.functionalize(fa.flash_attn_func)(*qkv())


def test_offsets_on_a_device_are_asserted_there_once_until_they_change(monkeypatch):
    asserted = []
    monkeypatch.setattr(value_checks, "assert_on_device", lambda _, rule: asserted.append(rule))
    tensors, offsets = qkv(8, batch=None, device="meta"), offsets_of([3, 5], "meta")

    def asserts(offsets, longest=5):
        asserted.clear()
        request = packed_request(*tensors, offsets, offsets, longest, longest)
        value_checks.check_sequence_offsets(request.problem)
        return [rule.split()[0] for rule in asserted]

    assert asserts(offsets) == ["cu_seqlens_q", "max_seqlen_q"]
    assert not asserts(offsets)
    assert asserts(offsets.add_(0))
    assert asserts(offsets, longest=4)
    assert asserts(offsets.clone(), longest=4)
