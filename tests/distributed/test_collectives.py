"""torch's collectives under `exact_derivatives`, against one process with every rank's rows."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as nn_functions
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import flash_attn_func as fa
from tests.support.tools import randn

from .derivatives import DERIVATIVES, dual, gradient
from .helpers import assert_all_accurate
from .ranks import on_ranks


def world():
    return dist.group.WORLD


def total(x):
    return x.sum(0).expand_as(x)


def gathered(x):
    return x.flatten(0, 1).expand(2, -1, -1)


def scattered(x):
    return x.sum(0).unflatten(0, (2, -1))


def exchanged(x):
    return x.unflatten(1, (2, -1)).transpose(0, 1).flatten(1, 2)


def of_rank_one(x):
    return x[1].expand_as(x)


def into_a_buffer(x):
    buffer = torch.empty_like(x)
    result = nn_functions.all_to_all_single(buffer, x)
    return result if forward_ad._current_level < 0 else buffer


def awaited_view(x):
    """As diffusers waits."""
    flat = funcol.all_reduce(x, "sum", world()).view(-1)
    return (flat.wait() if isinstance(flat, funcol.AsyncCollectiveTensor) else flat).view_as(x)


def unevenly(x):
    """Rank 0 keeps one row and sends three."""
    sent, received = [([1, 3], [1, 3]), ([3, 1], [3, 1])][dist.get_rank()]
    return funcol.all_to_all_single(x, received, sent, world())


# What each rank runs on its (4, 2) tensor, and the same for all ranks' tensors, stacked.
COLLECTIVES = {
    "all_reduce": (lambda x: funcol.all_reduce(x, "sum", world()), total),
    "all_gather": (lambda x: funcol.all_gather_tensor(x, 0, world()), gathered),
    "all_gather along columns": (
        lambda x: funcol.all_gather_tensor(x, 1, world()),
        lambda x: torch.cat([*x], 1).expand(2, -1, -1),
    ),
    "reduce_scatter": (lambda x: funcol.reduce_scatter_tensor(x, "sum", 0, world()), scattered),
    "all_to_all": (
        unevenly,
        lambda x: torch.stack([torch.cat([x[0, :1], x[1, :3]]), torch.cat([x[0, 1:], x[1, 3:]])]),
    ),
    "broadcast": (lambda x: funcol.broadcast(x, 1, world()), of_rank_one),
    "permute": (
        lambda x: funcol.permute_tensor(x.flatten(), [1, 0], world()).view_as(x),
        lambda x: x.flip(0),
    ),
    "wait": (lambda x: funcol.wait_tensor(funcol.all_reduce(x, "sum", world())), total),
    "wait for a view": (awaited_view, total),
    "all_reduce_coalesced": (
        lambda x: torch.mul(*funcol.all_reduce_coalesced([x, x.cos()], "sum", world())),
        lambda x: total(x) * total(x.cos()),
    ),
    "all_gather_coalesced": (
        lambda x: torch.mul(*funcol.all_gather_into_tensor_coalesced([x, x.cos()], world())),
        lambda x: gathered(x * x.cos()),
    ),
    "nn.all_reduce": (nn_functions.all_reduce, total),
    "nn.broadcast": (lambda x: nn_functions.broadcast(x, 1), of_rank_one),
    "nn.all_gather": (lambda x: torch.cat(nn_functions.all_gather(x)), gathered),
    "nn.all_to_all_single": (into_a_buffer, exchanged),
    "nn.all_to_all": (
        lambda x: torch.cat(
            nn_functions.all_to_all([torch.empty_like(y) for y in x.chunk(2)], x.chunk(2))
        ),
        exchanged,
    ),
    "nn.scatter": (
        lambda x: nn_functions.scatter(x.chunk(2), 1),
        lambda x: x[1].unflatten(0, (2, -1)),
    ),
}
if torch.__version__ >= "2.16":
    COLLECTIVES["all_reduce by a ReduceOp"] = (
        lambda x: funcol.all_reduce(x, dist.ReduceOp.SUM, world()),
        total,
    )


class Layer(nn.Module):
    def __init__(self, collective):
        super().__init__()
        self.collective = collective

    def forward(self, x):
        return self.collective(x.sin()).tanh()


@on_ranks(2)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_every_derivative(name):
    parallel, single = map(Layer, COLLECTIVES[name])
    x, u, rank = randn(2, 4, 2), randn(2, 4, 2), dist.get_rank()
    for derivative in DERIVATIVES.values():
        actual = derivative(fa.exact_derivatives(parallel), x[rank], u[rank])
        assert_all_accurate(actual, derivative(single, x, u)[rank])


def in_place(collective, **options):
    def run(x):
        collective(x := x.clone(), **options)
        return x

    return run


@on_ranks(2)
def test_all_reduce_in_place_has_tangents():
    parallel, single = fa.exact_derivatives(Layer(in_place(dist.all_reduce))), Layer(total)
    x, u, rank = randn(2, 4, 2), randn(2, 4, 2), dist.get_rank()
    for name in filter(str.islower, DERIVATIVES):
        actual = DERIVATIVES[name](parallel, x[rank], u[rank])
        assert_all_accurate(actual, DERIVATIVES[name](single, x, u)[rank])
    with pytest.raises(NotImplementedError, match="a tangent but no gradient"):
        DERIVATIVES["Jvp(grad)"](parallel, x[rank], u[rank])


@on_ranks(2)
def test_what_would_drop_a_tangent_raises():
    x = randn(4, 2)
    for collective in [
        in_place(dist.broadcast, src=0),
        in_place(dist.all_reduce, op=dist.ReduceOp.MAX),
        lambda x: dist.all_gather_into_tensor(x.new_empty(8, 2), x),
        lambda x: dist.all_to_all_single(torch.empty_like(x), x),
        lambda x: dist.isend(x, 1 - dist.get_rank()),
        lambda x: funcol.all_reduce(x, "max", world()),
        lambda x: nn_functions.all_reduce(x, dist.ReduceOp.MAX),
        lambda x: torch.ops._c10d_functional.all_reduce_(x, "sum", world().group_name),
    ]:
        for name in ("jvp", "forward_ad under no_grad", "Jvp(grad)"):
            with pytest.raises(NotImplementedError, match="would drop the tangent"):
                DERIVATIVES[name](fa.exact_derivatives(Layer(collective)), x, x)


@on_ranks(2)
def test_a_tensor_without_a_tangent_may_go_anywhere():
    def shifted(x):
        largest = funcol.all_reduce(x.detach(), "max", world())
        dist.broadcast(first := x.detach().clone(), 0)
        return x - largest - first

    x, u, rank = randn(2, 3), randn(2, 3), dist.get_rank()
    with fa.exact_derivatives():
        actual = func.jvp(shifted, (x[rank],), (u[rank],))
    assert_all_accurate(actual, ((x - x.amax(0) - x[0])[rank], u[rank]))


@on_ranks(2)
def test_a_tangent_on_one_rank_raises_on_all():
    def from_first(x):
        return funcol.broadcast(x.detach() if dist.get_rank() else x, 0, world())

    with fa.exact_derivatives(), pytest.raises(RuntimeError, match="on some ranks only"):
        dual(from_first, randn(3), randn(3))


@on_ranks(2)
def test_what_has_no_gradient_raises():
    x = randn(4, 2)
    largest = Layer(lambda x: nn_functions.all_reduce(x, dist.ReduceOp.MAX))
    with pytest.raises(NotImplementedError, match="has no gradient"):
        gradient(fa.exact_derivatives(largest), x.clone().requires_grad_())
    for collective in [
        in_place(dist.all_reduce),
        lambda x: dist.all_gather_into_tensor(x.new_empty(8, 2), x),
    ]:
        with pytest.raises(NotImplementedError, match="would drop the gradient"):
            DERIVATIVES["Grad"](fa.exact_derivatives(Layer(collective)), x, x)


@on_ranks(2)
def test_the_gradient_of_a_functional_maximum_is_right_or_raises():
    parallel = fa.exact_derivatives(Layer(lambda x: funcol.all_reduce(x, "max", world())))
    x, rank = randn(2, 4, 2).requires_grad_(), dist.get_rank()
    if torch.__version__ >= "2.16":
        expected = gradient(Layer(lambda x: x.amax(0).expand_as(x)), x)
        assert_all_accurate(gradient(parallel, x[rank]), expected[rank])
    else:
        with pytest.raises(RuntimeError, match=r"has no gradient|only supports 'sum'"):
            gradient(parallel, x[rank])


class OwnAllReduce(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return in_place(dist.all_reduce)(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def jvp(ctx, tangent):
        return OwnAllReduce.apply(tangent)

    @staticmethod
    def backward(ctx, cotangent):
        return in_place(dist.all_reduce)(cotangent)


@on_ranks(2)
@pytest.mark.parametrize("name", ["Grad", "Jvp(grad)", "Backward under forward_ad"])
def test_a_model_reaches_the_backward_pass_of_its_own_function(name):
    parallel, single = fa.exact_derivatives(Layer(OwnAllReduce.apply)), Layer(total)
    x, u, rank = randn(2, 4, 2), randn(2, 4, 2), dist.get_rank()
    actual = DERIVATIVES[name](parallel, x[rank], u[rank])
    assert_all_accurate(actual, DERIVATIVES[name](single, x, u)[rank])


@on_ranks(2)
def test_a_second_backward_pass_through_an_in_place_collective_raises():
    x, u = randn(2, 4, 2)
    refused = pytest.raises(NotImplementedError, match="allreduce in a backward pass has no grad")
    with fa.exact_derivatives(), refused:
        DERIVATIVES["Backward twice"](Layer(OwnAllReduce.apply), x, u)


@on_ranks(2)
def test_so_does_one_inside_a_reentrant_checkpoint():
    @torch.enable_grad()
    def penalty(x):
        return gradient(Layer(OwnAllReduce.apply), x, create_graph=True).square()

    refused = pytest.raises(NotImplementedError, match="allreduce in a backward pass has no grad")
    with fa.exact_derivatives(), refused:
        checkpoint(penalty, randn(4, 2).requires_grad_(), use_reentrant=True).sum().backward()


@on_ranks(2)
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_may_rerun_an_in_place_collective(use_reentrant):
    layer, x = Layer(in_place(dist.all_reduce)), randn(4, 2).requires_grad_()
    expected = gradient(layer, x)
    with fa.exact_derivatives():
        checkpoint(layer, x, use_reentrant=use_reentrant).sin().sum().backward()
    assert_all_accurate(x.grad, expected)


@on_ranks(2)
@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_compiled_tangent_is_right_or_raises(is_in_place):
    def reduced(x):
        if not is_in_place:
            return funcol.all_reduce(x, "sum", dist.group.WORLD)
        dist.all_reduce(x := x.clone())
        return x

    torch.compiler.reset()
    parallel = fa.exact_derivatives(Layer(reduced))
    x, u, rank = randn(2, 4, 2), randn(2, 4, 2), dist.get_rank()
    tangent = torch.compile(
        lambda x, u: func.jvp(parallel, (x,), (u,))[1], backend="aot_eager", fullgraph=True
    )
    assert_all_accurate(tangent(x[rank], u[rank]), dual(Layer(total), x, u)[rank])

    compiled = torch.compile(parallel, backend="aot_eager")
    assert_all_accurate(compiled(x[rank]), Layer(total)(x)[rank])
    if torch.__version__ >= "2.16":  # which runs a call on dual tensors uncompiled
        assert_all_accurate(dual(compiled, x[rank], u[rank]), dual(Layer(total), x, u)[rank])
    else:
        with pytest.raises(RuntimeError, match=r"would drop (a|the) tangent"):
            dual(compiled, x[rank], u[rank])
