"""Slapo's tracers keep attention as one leaf. Runs where Slapo is importable."""

import copy

import pytest
from torch import fx, nn

import flash_attn_func as fa
from flash_attn_func import flash_attn_func
from tests.support.cases import offsets_of
from tests.support.compare import assert_accurate, curvatures, gradients, outputs
from tests.support.tools import randn

slapo = pytest.importorskip("slapo")

LENGTH, HEADS, DIM = 6, 2, 4


def lengths(offsets, sides):
    return *[offsets] * sides, *[LENGTH] * sides


# Each takes qkv of shape (1, LENGTH, 3, HEADS, DIM) and the sequences' offsets.
CALLS = {
    "flash_attn_func": lambda x, _: flash_attn_func(
        x[:, :, 0], x[:, :, 1], x[:, :, 2], causal=True
    ),
    "flash_attn_kvpacked_func": lambda x, _: fa.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:]),
    "flash_attn_qkvpacked_func": lambda x, _: fa.flash_attn_qkvpacked_func(x, window_size=(2, 0)),
    "flash_attn_varlen_func": lambda x, offsets: fa.flash_attn_varlen_func(
        x[0, :, 0], x[0, :, 1], x[0, :, 2], *lengths(offsets, 2)
    ),
    "flash_attn_varlen_kvpacked_func": lambda x, offsets: fa.flash_attn_varlen_kvpacked_func(
        x[0, :, 0], x[0, :, 1:], *lengths(offsets, 2)
    ),
    "flash_attn_varlen_qkvpacked_func": lambda x, offsets: fa.flash_attn_varlen_qkvpacked_func(
        x[0], *lengths(offsets, 1)
    ),
}


class Attention(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call
        self.qkv = nn.Linear(HEADS * DIM, 3 * HEADS * DIM)

    def forward(self, x, offsets):
        return self.call(self.qkv(x).unflatten(-1, (3, HEADS, DIM)), offsets).flatten(-2)


class Block(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.attention = Attention(call)

    def forward(self, x, offsets):
        return x + self.attention(x, offsets)


@pytest.mark.parametrize("flatten", [False, True], ids=["hierarchical", "flattened"])
@pytest.mark.parametrize("tracer", ["pytorch", "dynamo"])
@pytest.mark.parametrize("name", CALLS)
def test_attention_is_one_leaf(name, tracer, flatten):
    model, x, offsets = (
        Block(CALLS[name]).double(),
        randn(1, LENGTH, HEADS * DIM),
        offsets_of([2, 4]),
    )
    schedule = slapo.create_schedule(copy.deepcopy(model))
    examples = {"concrete_args": {"x": x, "offsets": offsets}} if tracer == "dynamo" else {}
    assert schedule.trace(tracer=tracer, flatten=flatten, **examples)

    # Slapo only warns when tracing fails, and hands back the module as it was.
    traced = schedule.mod
    holder = traced.attention if tracer == "pytorch" and not flatten else traced
    assert isinstance(holder, fx.GraphModule)
    calls = [node.target for node in holder.graph.nodes if node.op == "call_function"]
    assert [call.__name__ for call in calls if "attn" in str(call)] == [name]

    built, _ = slapo.build(schedule, init_weights=False)
    for derivative in (outputs, gradients, curvatures):
        (actual,) = derivative(lambda x: (built(x, offsets),), (x,))
        (expected,) = derivative(lambda x: (model(x, offsets),), (x,))
        assert_accurate(actual, expected)
