"""What a score_mod or mask_mod may capture and do, and the errors for the rest."""

import contextlib
import sys
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._interface.arguments import dense_request
from flash_attn_func._mods.callables import log, record, recorder
from flash_attn_func._mods.program import read_program, stage_of

from ..settings.test_blocks import InterruptAt
from ..support.tools import Calls, assert_like_reference, qkv, randn

pytestmark = pytest.mark.usefixtures("_on_tiled")

TABLE = torch.arange(24, dtype=torch.float64).view(4, 6).sin()
EMBEDDING = torch.nn.Embedding.from_pretrained(TABLE)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ReversedAlias(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x


class ReversedInPlace(Reversed):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x


def in_no_grad(s, b, h, i, j):
    with torch.no_grad():
        return s * 2


def with_a_changing_tensor(s, b, h, i, j):
    frequency = torch.ones(4, dtype=torch.float64)
    for _ in range(3):
        s = s + (frequency[h] * (i - j)).sin()
        frequency *= 2
    return s


def through_an_alias(s, b, h, i, j):
    alias = s.to(s.dtype).contiguous()
    alias *= 2
    return s


def through_a_detached_alias(s, b, h, i, j):
    s.detach().mul_(2)
    return s


def with_an_edit_in_no_grad(s, b, h, i, j):
    s = s + TABLE[h, j]
    with torch.no_grad():
        torch.zeros(()).add_(1)
    return s


def too_long(s, b, h, i, j):
    for _ in range(1100):
        s = s.sin()
    return s


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, ValueError, "__bool__.*torch.where"),
        (lambda s, b, h, i, j: s * [1, 2, 3, 4][h], ValueError, "__index__"),
        (lambda s, b, h, i, j: s * h.item(), ValueError, "item"),
        (lambda s, b, h, i, j: s.lgamma(), ValueError, "the operation lgamma"),
        (lambda s, b, h, i, j: s + torch.rand_like(s), ValueError, "the operation rand_like"),
        (lambda s, b, h, i, j: torch.ops.aten.tanh(s), ValueError, "torch.ops.aten.tanh"),
        (lambda s, b, h, i, j: s.round(decimals=1), ValueError, "round with .*decimals="),
        (lambda s, b, h, i, j: s & i, ValueError, "bitwise_and on torch.float64"),
        (lambda s, b, h, i, j: torch.where(i, s, s), ValueError, "condition of torch.int64"),
        (lambda s, b, h, i, j: s + TABLE[h], ValueError, r"shape \(6,\) as a number"),
        (lambda s, b, h, i, j: s + TABLE, ValueError, r"shape \(4, 6\) as a number"),
        (lambda s, b, h, i, j: s + TABLE[h, s], ValueError, "an index of torch.float64"),
        (lambda s, b, h, i, j: s + TABLE[h, i > j], ValueError, "an index of torch.bool"),
        (lambda s, b, h, i, j: s + TABLE[h, i, j], IndexError, r"3 indices .* \(4, 6\)"),
        (lambda s, b, h, i, j: s + TABLE.cfloat()[h, j], ValueError, "complex64"),
        (lambda s, b, h, i, j: s + (i + 2**70), ValueError, "64 bits"),
        (lambda s, b, h, i, j: Reversed.apply(s), ValueError, "autograd.Function"),
        (lambda s, b, h, i, j: ReversedAlias.apply(s), ValueError, "autograd.Function"),
        (lambda s, b, h, i, j: None, TypeError, "score_mod must return a tensor, got None"),
        (lambda s, b, h, i, j: ReversedInPlace.apply(s), ValueError, "autograd.Function"),
        (lambda s, b, h, i, j: s + torch.rand(()), ValueError, "rand, which would draw once"),
        (lambda s, b, h, i, j: F.embedding(h, TABLE, 0)[j], ValueError, "with padding_idx"),
        (in_no_grad, ValueError, "no_grad"),
        (through_a_detached_alias, ValueError, "in place on what detach"),
        (with_an_edit_in_no_grad, ValueError, "no_grad"),
        (too_long, ValueError, "1024 operations, got 1101"),
        (
            lambda s, b, h, i, j: sum(torch.ones(4 + n)[h] for n in range(33)),
            ValueError,
            "32 tensors that differ in shape or dtype, got 33",
        ),
        (TABLE, TypeError, "score_mod must be a function of"),
    ],
)
def test_what_cannot_be_recorded_is_named(score_mod, error, message):
    with Calls() as calls, pytest.raises(error, match=message):
        fa.flash_attn_func(*qkv(), score_mod=score_mod)
    assert not calls.counts


def test_a_function_is_refused_under_no_grad_too():
    with torch.no_grad(), pytest.raises(ValueError, match=r"autograd\.Function"):
        fa.flash_attn_func(*qkv(), score_mod=lambda s, b, h, i, j: Reversed.apply(s))


def test_an_interrupt_anywhere_in_a_recording_leaves_nothing_behind():
    def add(x):
        return x + torch.compiler.is_compiling()

    q, compiled = torch.zeros(1), torch.compile(add, backend="eager")
    for line in count(1):
        tracer = sys.gettrace()
        sys.settrace(InterruptAt(line, recorder.__file__, log.__file__, contextlib.__file__))
        try:
            record(None, lambda b, h, i, j: i >= 1 - j, q)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert not torch.overrides.has_torch_function((q,))
        assert compiled(q) == 1
    assert line > 100


def test_a_mask_must_be_bool():
    with pytest.raises(TypeError, match=r"mask_mod must return a bool tensor, got torch\.int64"):
        fa.flash_attn_func(*qkv(), mask_mod=lambda b, h, i, j: i - j)


def test_fx_refuses_a_function():
    def attend(q):
        return fa.flash_attn_func(q, q, q, mask_mod=lambda b, h, i, j: i >= j)

    with pytest.raises(TypeError, match=r"torch\.fx graph cannot hold"):
        fx.symbolic_trace(attend)


with torch.inference_mode():
    MADE_FOR_INFERENCE = TABLE.clone()


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: s + TABLE[h][j],
        lambda s, b, h, i, j: s + TABLE[:, 1][h] * TABLE.T[j - 6, -1],
        lambda s, b, h, i, j: s + TABLE.exp()[h, j] / TABLE.shape[0],
        lambda s, b, h, i, j: s + TABLE.float().to(s)[h, j].to(device=s.device, dtype=s.dtype),
        lambda s, b, h, i, j: s * torch.tensor(2.0, device=s.device) + TABLE[0, 1],
        lambda s, b, h, i, j: s + TABLE[:1].expand(4, 6)[h, j] + TABLE.bfloat16()[h, i],
        lambda s, b, h, i, j: s * torch.arange(6, dtype=torch.uint8)[j],
        lambda s, b, h, i, j: s + MADE_FOR_INFERENCE.add(0)[h, j],
        lambda s, b, h, i, j: TABLE[h, j],
        lambda s, b, h, i, j: i * j,
        lambda s, b, h, i, j: sum((s * x).sin() for x in TABLE.repeat(1, 2).flatten()),
        lambda s, b, h, i, j: s + sum(TABLE.roll(n)[0][j] * TABLE.roll(n)[1, 1] for n in range(40)),
        with_a_changing_tensor,
        through_an_alias,
        lambda s, b, h, i, j: 0.5,
        lambda s, b, h, i, j: s,
    ],
)
def test_functions_as_people_write_them(score_mod):
    tensors = qkv(requires_grad=True)

    def compute(module):
        out = module.flash_attn_func(*tensors, score_mod=score_mod)
        return out, torch.autograd.grad(out.square().sum(), tensors, materialize_grads=True)

    assert_like_reference(compute)


@pytest.mark.parametrize(
    ("written", "tidy"),
    [
        (lambda s, b, h, i, j: s + TABLE[h, :][j], lambda s, b, h, i, j: s + TABLE[h, j]),
        (lambda s, b, h, i, j: s + TABLE[h, ...][j], lambda s, b, h, i, j: s + TABLE[h, j]),
        (lambda s, b, h, i, j: s + EMBEDDING(h)[j], lambda s, b, h, i, j: s + TABLE[h, j]),
        (lambda s, b, h, i, j: s * TABLE[0, 1:2], lambda s, b, h, i, j: s * TABLE[0, 1]),
        (lambda s, b, h, i, j: s + MADE_FOR_INFERENCE[h, j], lambda s, b, h, i, j: s + TABLE[h, j]),
    ],
)
def test_another_spelling_gives_the_same_result(written, tidy):
    tensors = qkv(requires_grad=True)
    results = [fa.flash_attn_func(*tensors, score_mod=mod) for mod in (written, tidy)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(out.square().sum(), tensors) for out in results))


def test_a_closure_is_read_on_each_call_and_its_values_are_no_part_of_the_program():
    tensors, state, stages = qkv(), {}, set()

    def score_mod(s, b, h, i, j):
        return s * state["gain"] + state["table"][h, (i + state["shift"]) % 5]

    for state["gain"], state["shift"], state["table"] in ((1.0, 0, TABLE), (0.3, 7, randn(9, 5))):
        assert_like_reference(lambda module: module.flash_attn_func(*tensors, score_mod=score_mod))
        stages.add(stage_of(dense_request(*tensors, score_mod=score_mod).problem))
    assert len(stages) == 1


def test_functions_that_change_nothing_keep_the_call_plain():
    mods = {
        "score_mod": lambda s, *_: s,
        "mask_mod": lambda b, *_: b.new_ones((), dtype=torch.bool),
    }
    assert dense_request(*qkv(), **mods).problem.options.program is None


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "score=0 mask=;exec float",
        "score=1 mask=;score float/0;add float 0 1",
        "score=1 mask=;score float/0;sin float -1",
        "score=1 mask=;head int;sin float 0",
        "score=0 mask=;literal float/1.0)+(2",
        "score=0 mask=;literal float/nan",
        "score=0 mask=;score float/3",
        "score=0 mask=;load float/0 1",
        "score=0 mask=;head int",
        "score= mask=1;score float/0;less bool 0 0",
    ],
)
def test_malformed_text_is_refused(text):
    with pytest.raises(ValueError, match="program is malformed"):
        read_program(text)


@pytest.mark.parametrize(
    "text",
    [
        "score=0 mask=;argument float/0",
        "score=1 mask=;head int;load float 0/1 0",
        "score=1 mask=;head int;load float 0 0/0 0",
        "score= mask=1;head int;load bool 0/0 0",
        "score=1 mask=;batch int;to_float float 0",
    ],
)
def test_a_program_that_its_operands_do_not_fit_is_refused(text):
    slots = "inputs.0.q inputs.0.k inputs.0.v inputs.0.captured_0"
    with pytest.raises(ValueError, match="operands do not fit"):
        torch.ops.flash_attn_func.any_pass([*qkv(), randn(1, 4)], slots, 1, "out lse", program=text)
