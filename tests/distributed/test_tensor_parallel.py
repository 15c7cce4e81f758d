"""torch's tensor parallelism under `exact_derivatives`, against one process in float64."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import flash_attn_func as fa
from tests.support.tools import randn

from .derivatives import DERIVATIVES, gradient
from .helpers import assert_all_accurate, mesh_of, own_slice, whole
from .ranks import on_ranks

WIDTH, DIM = 8, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.out, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH) for _ in range(6)
        )

    def forward(self, x):
        h = self.first(x)
        q, k, v = (f(h).unflatten(-1, (-1, DIM)).transpose(1, 2) for f in (self.q, self.k, self.v))
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.up(self.second(x))))


def plan(style):
    tokens = Shard(1) if style == "sequence" else Replicate()
    is_local = style != "dtensors"
    column = ColwiseParallel(input_layouts=tokens, use_local_output=is_local)
    styles = dict.fromkeys(["q", "k", "v", "up"], column)
    styles |= dict.fromkeys(["out", "down"], RowwiseParallel(output_layouts=tokens))
    return styles | dict.fromkeys(["first", "second"] * (style == "sequence"), SequenceParallel())


def models(style):
    single = Block().double()
    return parallelize_module(copy.deepcopy(single), mesh_of(), plan(style)), single


@on_ranks(2)
@pytest.mark.parametrize(
    ("style", "form"), [("local", "model"), ("sequence", "model"), ("dtensors", "block")]
)
@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_in_the_input(style, form, name):
    parallel, single = models(style)
    parallel = fa.replace_sdpa(parallel) if form == "model" else fa.replace_sdpa()(parallel)
    x, u = randn(2, 4, WIDTH), randn(2, 4, WIDTH)
    own = own_slice if style == "sequence" else lambda x: x
    expected = DERIVATIVES[name](fa.replace_sdpa(single), x, u)
    assert_all_accurate(DERIVATIVES[name](parallel, own(x), own(u)), own(expected))


def parameter_hvp(model, x, direction, order):
    parameters = dict(model.named_parameters())

    def loss(parameters):
        return func.functional_call(model, parameters, x).sin().sum()

    if order == "FR":
        with fa.exact_derivatives():  # torch.func itself must give a DTensor its tangent
            return tuple(func.jvp(func.grad(loss), (parameters,), (direction,))[1].values())
    leaves = list(parameters.values())
    gradients = torch.autograd.grad(loss(parameters), leaves, create_graph=True)
    return torch.autograd.grad(gradients, leaves, list(direction.values()))


@on_ranks(2)
@pytest.mark.parametrize("style", ["local", "sequence"])
@pytest.mark.parametrize("order", ["FR", "RR"])
def test_hvp_in_the_parameters(style, order):
    parallel, single = map(fa.replace_sdpa, models(style))
    x = randn(2, 4, WIDTH)
    direction = {name: randn(*p.shape) for name, p in single.named_parameters()}
    placed = {
        name: distribute_tensor(direction[name], p.device_mesh, p.placements)
        if isinstance(p, DTensor)
        else direction[name]
        for name, p in parallel.named_parameters()
    }
    actual = parameter_hvp(parallel, own_slice(x) if style == "sequence" else x, placed, order)
    actual = dict(zip(placed, whole(actual), strict=True))
    expected = parameter_hvp(single, x, direction, order)
    assert_all_accurate(tuple(actual[name] for name in direction), expected)


@on_ranks(2)
@pytest.mark.parametrize("style", ["local", "sequence"])
def test_a_training_step_keeps_its_bits_and_placements(style):
    ours, _ = models(style)
    theirs, x = copy.deepcopy(ours), randn(2, 4, WIDTH)
    fa.exact_derivatives(ours)
    outputs = [checkpoint(model, x, use_reentrant=False) for model in (ours, theirs)]
    assert type(outputs[0]) is type(outputs[1])
    assert torch.equal(*outputs)
    for out in outputs:
        out.sin().sum().backward()
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert type(a.grad) is type(b.grad)
        assert getattr(a.grad, "placements", None) == getattr(b.grad, "placements", None)
        assert torch.equal(*whole((a.grad, b.grad)))


def gathered(x):
    return DTensor.from_local(x, mesh_of(), [Shard(1)]).sin().full_tensor()


def reduced(reduction, x):
    return reduction(DTensor.from_local(x, mesh_of(), [Shard(1)])).full_tensor()


def summed(x):
    terms = DTensor.from_local(x.sin(), mesh_of(), [Partial()])
    return terms.redistribute(placements=[Replicate()], async_op=True).to_local()


def resharded(x):
    rows = DTensor.from_local(x, mesh_of(), [Shard(1)]).redistribute(placements=[Shard(2)])
    rows = (rows * rows.sum(1, keepdim=True)).sin()
    assert isinstance(rows, DTensor)
    assert rows.placements == (Shard(2),)
    assert rows.device_mesh == mesh_of()
    return rows.redistribute(placements=[Shard(1)]).to_local()


def with_partial_gradient(x):
    everything = DTensor.from_local(x, mesh_of(), [Shard(1)]).full_tensor(
        grad_placements=[Partial()]
    )
    return own_slice(everything.cumsum(1).sin())


CONVERSIONS = {
    "gathered": (lambda x: gathered(x).cumsum(1)[:, 2:], lambda x: x.sin().cumsum(1)[:, 2:]),
    "summed": (summed, lambda x: sum(x.sin().chunk(2, 1))),
    "resharded": (resharded, lambda x: (x * x.sum(1, keepdim=True)).sin()),
    "with_partial_gradient": (with_partial_gradient, lambda x: x.cumsum(1).sin()),
}
HAS_MORE_OPERATORS = torch.__version__ >= "2.13"  # torch 2.6 raises for these on a DTensor
if HAS_MORE_OPERATORS:
    CONVERSIONS["norm"] = partial(reduced, torch.norm), torch.norm
    CONVERSIONS["std"] = partial(reduced, torch.std), torch.std


@on_ranks(2)
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_conversions(conversion):
    mesh_of()  # torch 2.6 cannot make one under a transform
    parallel, single = CONVERSIONS[conversion]
    x, u = randn(2, 4, 2), randn(2, 4, 2)
    is_replicated = conversion in ("gathered", "summed", "norm", "std")
    for name, derivative in DERIVATIVES.items():
        actual = derivative(fa.exact_derivatives(parallel), own_slice(x), own_slice(u))
        expected = derivative(single, x, u)
        is_whole = is_replicated and name.islower()
        assert_all_accurate(actual, expected if is_whole else own_slice(expected))


@on_ranks(2)
def test_what_has_no_tangent_raises():
    def largest(x):
        return DTensor.from_local(x, mesh_of(), [Partial("max")]).full_tensor()

    def mixed(x):
        return DTensor.from_local(x, mesh_of(), [Shard(0)]) * torch.ones(4)

    mesh_of()
    x = randn(2)
    with fa.exact_derivatives():
        with pytest.raises(NotImplementedError, match="a rank's own term"):
            func.jvp(largest, (x,), (x,))
        with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
            func.jvp(mixed, (x,), (x,))


@on_ranks(2)
def test_nothing_stays_patched():
    import torch.distributed.nn.functional as nn_functions
    from torch.distributed import _functional_collectives
    from torch.distributed.tensor import _api

    owners = DTensor, dist.ProcessGroup, _functional_collectives, nn_functions._AllReduce
    owners += _api._FromTorchTensor, _api._ToTorchTensor, _api.Redistribute
    before = [dict(vars(owner)) for owner in owners]
    model, x = fa.replace_sdpa(models("local")[0]), randn(2, 4, WIDTH)
    func.jvp(model, (x,), (x,))
    with pytest.raises(RuntimeError), fa.exact_derivatives():
        model(x[..., 1:])
    assert [dict(vars(owner)) for owner in owners] == before
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        gathered(forward_ad.make_dual(x, x))


@on_ranks(2)
def test_a_tangent_on_one_rank_raises_on_all():
    def from_first(x):
        return summed(x.detach() if dist.get_rank() else x)

    mesh_of()
    with fa.exact_derivatives(), pytest.raises(RuntimeError, match="on some ranks only"):
        DERIVATIVES["jvp"](from_first, randn(3), randn(3))


@on_ranks(2)
@pytest.mark.parametrize("name", ["jvp", "forward_ad under no_grad"])
def test_distribute_tensor_refuses_a_tangent(name):
    scattered = partial(distribute_tensor, device_mesh=mesh_of(), placements=[Shard(0)])
    with fa.exact_derivatives(), pytest.raises(NotImplementedError, match="distribute_tensor"):
        DERIVATIVES[name](scattered, randn(4), randn(4))


@on_ranks(2)
def test_an_embedding_split_by_rows_has_a_tangent_in_its_weight():
    single, tokens, direction = nn.Embedding(8, 2).double(), torch.tensor([1, 7, 3]), randn(8, 2)
    parallel = parallelize_module(single, mesh_of(), RowwiseParallel(input_layouts=Replicate()))
    placed = distribute_tensor(direction, mesh_of(), [Shard(0)])

    def look_up(weight):
        return func.functional_call(parallel, {"weight": weight}, tokens)

    with fa.exact_derivatives():
        actual = DERIVATIVES["jvp"](look_up, parallel.weight.detach(), placed)
    assert_all_accurate(actual, direction[tokens])


@on_ranks(2)
def test_loss_parallel_has_first_derivatives_only():
    x, u, labels = randn(3, 8), randn(3, 8), torch.tensor([1, 7, 3])
    single = partial(F.cross_entropy, target=labels)

    @fa.exact_derivatives
    def parallel(x):
        return single(DTensor.from_local(x, mesh_of(), [Shard(1)])).full_tensor()

    mesh_of()
    own = own_slice(x).contiguous(), own_slice(u).contiguous()
    with loss_parallel():
        actual = gradient(parallel, own[0].clone().requires_grad_())
        assert_all_accurate(actual, own_slice(DERIVATIVES["Grad"](single, x, u)))
        refused = ["Backward twice"]
        if HAS_MORE_OPERATORS:
            jvp = DERIVATIVES["jvp"]
            assert_all_accurate(jvp(parallel, *own), jvp(single, x, u))
            refused += ["Jvp(grad)", "Grad(jvp)"]
        for name in refused:
            with pytest.raises(NotImplementedError, match="loss_parallel"):
                DERIVATIVES[name](parallel, *own)
