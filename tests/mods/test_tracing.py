"""Programs under torch.compile, export, checkpoints and the FLOP counter."""

import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_func as fa
from flash_attn_func._mods.callables import record

from ..support.compare import curvatures, gradients
from ..support.tools import qkv, randn
from .test_recording import EMBEDDING, TABLE, Reversed, ReversedAlias, with_a_changing_tensor

pytestmark = pytest.mark.usefixtures("_on_tiled")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def biased(module, q, k, v, table, gain=0.5):
    length = q.shape[1]

    def score_mod(score, b, h, i, j):
        score *= b + 1
        score = score + table[h][(i - j).clamp(-3, 3)]
        return torch.where(i == j, 0.0, score.tanh() * gain)

    def mask_mod(b, h, i, j):
        return (j <= i) | (j >= length - 2)

    return module.flash_attn_func(q, k, v, score_mod=score_mod, mask_mod=mask_mod)


def inputs(length=6):
    return (*qkv(length), randn(4, 7))


def loss(module):
    return lambda *tensors: biased(module, *tensors).square().sum()


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_compiled_step(backend):
    tensors = inputs()
    compiled = torch.compile(loss(fa), backend=backend, fullgraph=True)
    found = gradients(lambda *x: (compiled(*x),), tensors)
    assert_close(found, gradients(lambda *x: (loss(fa.reference)(*x),), tensors))


def test_compiled_per_sample_curvature():
    *tensors, table = inputs()

    def derivative(module):
        def product(table):
            gradient = func.grad(lambda table: loss(module)(*tensors, table))
            return func.jvp(gradient, (table,), (table.cos(),))[1]

        return func.vmap(product)

    tables = torch.stack([table, table.sin()])
    compiled = torch.compile(derivative(fa), backend="aot_eager", fullgraph=True)
    assert_close(compiled(tables), derivative(fa.reference)(tables))


def test_one_graph_serves_every_length_and_table():
    compiled = torch.compile(loss(fa), backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (9, 12, 31):
        tensors = inputs(length)
        with torch._dynamo.config.patch(error_on_recompile=length != 9):
            assert_close(compiled(*tensors), loss(fa.reference)(*tensors))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_number_that_changes_at_every_step_is_compiled_for_twice(backend):
    def step(module, gain):
        return lambda *tensors: (biased(module, *tensors, gain),)

    compiled, tensors = torch.compile(biased, backend=backend, fullgraph=True), inputs()
    for n, gain in enumerate((0.5, 2.0, -1.0, 1 + 2**-40, 0.3)):
        with torch._dynamo.config.patch(error_on_recompile=n >= 2):
            found = gradients(lambda *x, gain=gain: (compiled(fa, *x, gain),), tensors)
        assert_close(found, gradients(step(fa.reference, gain), tensors), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: s.lgamma(), "lgamma"),
        (lambda s, b, h, i, j: s + s.data, "data"),
        (lambda s, b, h, i, j: s if i > j else -s, "__bool__"),
        (lambda s, b, h, i, j: Reversed.apply(s), "autograd.Function"),
        (lambda s, b, h, i, j: ReversedAlias.apply(s), "autograd.Function"),
    ],
)
def test_a_compiled_call_refuses_what_an_eager_one_does(score_mod, message):
    compiled = torch.compile(
        lambda *x: fa.flash_attn_func(*x, score_mod=score_mod), backend="eager"
    )
    with pytest.raises(Exception, match=message):
        compiled(*qkv(requires_grad=True))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", [Reversed, ReversedAlias])
def test_a_compiled_helper_hides_no_function(function, compiled):
    def attend(*tensors):
        return fa.flash_attn_func(*tensors, score_mod=lambda score, *_: helper(score))

    tensors = qkv(requires_grad=True)
    torch.compile(fa.flash_attn_func, backend="eager")(*tensors)  # lets Dynamo trace the recorder
    helper = torch.compile(lambda score: 2 * function.apply(score), backend="eager")
    with pytest.raises(Exception, match=r"autograd\.Function"):
        (torch.compile(attend, backend="eager") if compiled else attend)(*tensors)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_helper_is_refused_and_stays_compiled(fullgraph):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    helper = torch.compile(lambda x: (2 * x).tanh(), backend=counting, fullgraph=fullgraph)
    for _ in range(2):
        with pytest.raises(ValueError, match="a separately compiled function"):
            fa.flash_attn_func(*qkv(), score_mod=lambda score, *_: helper(score))
        helper(torch.ones(()))
    assert len(graphs) == 1


def test_a_compiled_helper_that_only_applies_a_function_hides_nothing():
    helper = torch.compile(lambda score: ReversedAlias.apply(score), backend="eager")
    with pytest.raises(Exception, match="score_mod and mask_mod cannot use"):
        fa.flash_attn_func(*qkv(), score_mod=lambda score, *_: 2 * helper(score))


def test_another_thread_compiles_and_forks_while_a_function_is_recorded():
    def add(x):
        return x + torch.compiler.is_compiling()

    def meanwhile():
        results.append(torch.compile(add, backend="eager", fullgraph=True)(torch.zeros(())))
        if (child := os.fork()) == 0:
            signal.alarm(20)
            record(None, lambda b, h, i, j: i >= j, torch.zeros(1))
            os._exit(0)
        results.append(os.waitpid(child, 0)[1])

    def mask_mod(b, h, i, j):
        with ThreadPoolExecutor(1) as other:
            other.submit(meanwhile).result()
        return i >= j

    results = []
    fa.flash_attn_func(*qkv(), mask_mod=mask_mod)
    assert results == [1, 0]


@torch.compiler.allow_in_graph
def opaque(x):
    return x.sin()


ACTIVATION = torch.nn.LeakyReLU(0.2)


@pytest.mark.parametrize(
    ("score_mod", "fullgraph"),
    [
        (lambda s, b, h, i, j: s + opaque(s), False),
        (lambda s, b, h, i, j: ACTIVATION(s) + EMBEDDING(h)[j], True),
        (with_a_changing_tensor, True),
        (lambda s, b, h, i, j: s * TABLE[0, 1].float() + (j > TABLE[0, 2].int()), True),
        (lambda s, b, h, i, j: torch.where(41 / (j + 40) >= 1, s, -s), True),
    ],
)
def test_compiled_functions_as_people_write_them(score_mod, fullgraph):
    def attend(module):
        return lambda *x: (module.flash_attn_func(*x, score_mod=score_mod),)

    compiled, tensors = torch.compile(attend(fa), backend="eager", fullgraph=fullgraph), qkv()
    assert_close(gradients(compiled, tensors), gradients(attend(fa.reference), tensors))


def test_a_compiled_call_follows_an_exponent_that_changes():
    def attend(module, exponent):
        return module.flash_attn_func(*tensors, score_mod=lambda s, *_: s.tanh() ** exponent)

    tensors, compiled = qkv(), torch.compile(attend, backend="eager", fullgraph=True)
    for exponent in (2, 3):
        assert_close(compiled(fa, exponent), attend(fa.reference, exponent))


def test_a_graph_break_inside_a_function():
    def helper(score, gain):
        score = gain * score.sin()
        torch._dynamo.graph_break()
        return gain * score

    def attend(module, gain):
        def score_mod(score, b, h, i, j):
            return helper(score, gain) + gain * table[h, i]

        return module.flash_attn_func(*tensors, score_mod=score_mod)

    *tensors, table = inputs()
    compiled = torch.compile(lambda gain: attend(fa, gain), backend="eager")
    for gain in (0.5, 2.0, -1.0):
        assert_close(compiled(gain), attend(fa.reference, gain))


@pytest.mark.parametrize("dynamic", [None, True])
def test_graph_breaks_inside_two_functions(dynamic):
    def by_key(score, b, h, i, j, table):
        torch._dynamo.graph_break()
        return score + table[h, j]

    def by_query(score, b, h, i, j, table):
        torch._dynamo.graph_break()
        return score.sin() * table[h, i]

    def attend(module, q, k, v, table):
        first = module.flash_attn_func(q, k, v, score_mod=lambda *x: by_key(*x, table))
        return (first + module.flash_attn_func(q, k, v, score_mod=lambda *x: by_query(*x, table)),)

    compiled, tensors = torch.compile(attend, backend="aot_eager", dynamic=dynamic), inputs()
    assert_close(
        gradients(partial(compiled, fa), tensors), gradients(partial(attend, fa.reference), tensors)
    )


def test_compiled_flex_attention():
    block_mask = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 6, 6, "cpu", BLOCK_SIZE=4)
    q, table = randn(2, 4, 6, 4), randn(4, 11)

    def attend(q, table):
        return (fa.flex_attention(q, q, q, lambda s, b, h, i, j: s + table[h, i - j], block_mask),)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert_close(gradients(compiled, (q, table)), gradients(attend, (q, table)))


class Biased(torch.nn.Module):
    def forward(self, q, k, v, table):
        return biased(fa, q, k, v, table)


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_has_every_derivative_at_any_length(strict):
    length = {1: torch.export.Dim("length", min=3)}
    shapes = length, length, length, None
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(Biased(), inputs(), dynamic_shapes=shapes, strict=strict), file
    )
    file.seek(0)
    loaded, tensors = torch.export.load(file).module(), inputs(11)
    found = curvatures(lambda *x: (loaded(*x),), tensors)
    assert_close(found, curvatures(lambda *x: (biased(fa.reference, *x),), tensors))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_gives_a_captured_parameter_its_gradient(reentrant):
    *tensors, table = inputs()
    expected = func.grad(loss(fa.reference), 3)(*tensors, table)
    table.requires_grad_()
    tensors[0].requires_grad_()
    checkpoint(lambda *x: loss(fa)(*x, table), *tensors, use_reentrant=reentrant).backward()
    assert_close(table.grad, expected)


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_a_compiled_checkpoint(dropout_p):
    def block(q, k, v, table):
        def score_mod(score, b, h, i, j):
            return score.tanh() + table[h, j]

        return fa.flash_attn_func(q, k, v, dropout_p, score_mod=score_mod).sin()

    def attend(*tensors):
        return (checkpoint(block, *tensors, use_reentrant=False),)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=torch.__version__ >= "2.13")
    tensors, results = inputs(), []
    for function in (compiled, lambda *tensors: (block(*tensors),)):
        torch.manual_seed(0)
        results.append(gradients(function, tensors))
    assert_close(*results)


def test_torch_autograds_own_transforms():
    *tensors, table = inputs()

    def derivatives(module):
        def of_table(table):
            return loss(module)(*tensors, table)

        with forward_ad.dual_level():
            dual = of_table(forward_ad.make_dual(table, table.cos()))
            tangent = forward_ad.unpack_dual(dual).tangent
        return tangent, torch.autograd.functional.hessian(of_table, table, vectorize=True)

    assert_close(derivatives(fa), derivatives(fa.reference))


def test_an_integer_tensor_can_be_mapped():
    tensors, documents = qkv(), torch.tensor([[0, 0, 0, 1, 1, 2], [0, 1, 1, 1, 1, 1]])

    def attend(module, ids):
        return module.flash_attn_func(*tensors, mask_mod=lambda b, h, i, j: ids[i] == ids[j])

    expected = torch.stack([attend(fa.reference, ids) for ids in documents])
    assert_close(func.vmap(lambda ids: attend(fa, ids))(documents), expected)


def test_flops_are_those_of_the_plain_call():
    def flops(attend):
        with FlopCounterMode(display=False) as counter:
            attend(*qkv(requires_grad=True)).sum().backward()
        return counter.get_total_flops()

    assert flops(lambda *x: biased(fa, *x, randn(4, 7))) == flops(fa.flash_attn_func) > 0
