"""torch's collectives under `exact_derivatives`, against one process that holds every rank's rows."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as nn_functions
from torch import func, nn
from torch.autograd import forward_ad

import flash_attn_func as fa
from tests.support.tools import randn

from .derivatives import DERIVATIVES, dual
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
