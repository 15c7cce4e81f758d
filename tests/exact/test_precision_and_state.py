"""What torch's layers do besides their formula: dtypes, layouts, statistics, memory and errors."""

import copy
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flash_attn_func import exact_derivatives, replace_sdpa

from ..support.differences import derivative, directions_for, wrong_orders
from ..support.tools import randn


def twice_forward(function, x):
    """The value, by the formula."""
    return func.jvp(lambda x: func.jvp(function, (x,), (x,))[0], (x,), (x,))[0]


def norm_loss(x):
    return (F.layer_norm(x.sin(), x.shape[-1:]) + 0.3).sin().sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_are_computed_in_float32(dtype):
    x, norm = (300 + 20 * torch.randn(4, 64)).to(dtype), nn.LayerNorm(64)
    actual = twice_forward(exact_derivatives(norm), x)
    assert_close(actual, norm(x.float()).to(dtype))


@pytest.mark.parametrize("layer", [lambda x: F.mse_loss(x, x.sin()), lambda x: x.norm(dim=0)])
def test_autocast_decides_the_dtype(layer):
    x = torch.randn(4, 8).bfloat16()
    with torch.autocast("cpu"):
        assert_close(twice_forward(exact_derivatives(layer), x), layer(x))


def test_a_recorded_backward_pass_outside_autocast_keeps_torchs_bits():
    def gradient(context):
        x = torch.linspace(-1, 2, 32).view(4, 8).bfloat16().requires_grad_()
        with torch.autocast("cpu"), context():
            loss = torch.cdist(x, x.sin()).sum()
        return torch.autograd.grad(loss, x, create_graph=True)

    assert_close(gradient(exact_derivatives), gradient(nullcontext), rtol=0, atol=0)


def test_channels_last_stays():
    x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    norm = nn.GroupNorm(2, 4)
    assert twice_forward(exact_derivatives(copy.deepcopy(norm)), x).stride() == norm(x).stride()


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("order", ["A", "AAA", "AD"])
def test_running_statistics_are_updated_once(kind, order):
    x, theirs = randn(3, 4, 5), kind(4, affine=True, track_running_stats=True).double()
    ours = exact_derivatives(copy.deepcopy(theirs))
    derivative(lambda x: ours(x).sin().sum(), order, directions_for(x))(x)
    theirs(x)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert ours.running_mean.abs().min() > 0


def test_a_result_can_be_edited_in_place():
    def loss(x):
        return F.batch_norm(x, None, None, training=True).tanh_().sum(0).prod()

    assert not wrong_orders(exact_derivatives(loss), randn(5, 3), ["A", "AA", "AAA"])


@pytest.mark.parametrize("is_recomputed", [False, True])
def test_an_input_that_torch_does_not_keep_can_be_edited_in_place(is_recomputed):
    centre = randn(4)

    def edited(x):
        hidden = x * 1
        hidden += F.pairwise_distance(hidden, centre, keepdim=True)
        return hidden.sin().sum()

    def loss(x):
        is_possible = is_recomputed and not torch._C._are_functorch_transforms_active()
        return checkpoint(edited, x, use_reentrant=False) if is_possible else edited(x)

    assert not wrong_orders(exact_derivatives(loss), randn(3, 4), ["A", "AA", "AR"])


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_unused_result_adds_nothing_to_the_gradient(create_graph):
    x = randn(2, 1, requires_grad=True)
    with exact_derivatives():
        _, mean = torch.std_mean(x, 1, correction=0)
    (gradient,) = torch.autograd.grad(mean.sum(), x, create_graph=create_graph)
    assert_close(gradient, torch.ones_like(x))


def saved_storages(context, function, x):
    storages = set()

    def note(tensor):
        storages.add((tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), context():
        loss = function(x)  # noqa: F841, as it keeps the addresses apart
    return sorted(size for _, size in storages)


def test_a_first_order_step_saves_what_torch_saves():
    def step(x):
        hidden = F.group_norm(F.layer_norm(x.exp(), (8,)), 2)
        return F.cross_entropy(2 * hidden.T[None], torch.arange(4)[None]) + F.mse_loss(hidden, x)

    x = torch.randn(4, 8, requires_grad=True)
    assert saved_storages(exact_derivatives, step, x) == saved_storages(nullcontext, step, x)


def test_a_checkpoint_frees_the_input_of_a_norm():
    inputs = []

    def block(x):
        hidden = x * 2
        inputs.append(weakref.ref(hidden))
        return F.layer_norm(hidden, (8,))

    with exact_derivatives():
        out = checkpoint(block, torch.randn(4, 8, requires_grad=True), use_reentrant=False)
    assert out.requires_grad
    assert inputs[0]() is None


@pytest.mark.parametrize("inner", [nullcontext, exact_derivatives, replace_sdpa])
def test_third_order_through_a_checkpoint_in_nested_blocks(inner):
    def loss(x):
        with exact_derivatives(), inner():
            return checkpoint(norm_loss, x, use_reentrant=False)

    x = randn(3, 5)
    expected = derivative(exact_derivatives(norm_loss), "FFF", directions_for(x))(x)
    assert_close(derivative(loss, "AAA", directions_for(x))(x), expected)


def test_third_order_under_saved_tensor_hooks():
    x = randn(3, 5)
    with torch.autograd.graph.save_on_cpu():
        actual = derivative(exact_derivatives(norm_loss), "AAA", directions_for(x))(x)
    assert_close(actual, derivative(exact_derivatives(norm_loss), "FFF", directions_for(x))(x))


def test_bad_arguments_get_torchs_error():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        twice_forward(exact_derivatives(lambda x: F.layer_norm(x, (3,))), randn(2, 4))


def test_a_subclass_keeps_its_type_and_every_order():
    class Tagged(torch.Tensor):
        pass

    x = randn(3, 5)
    with exact_derivatives():
        assert type(F.layer_norm(x.as_subclass(Tagged).requires_grad_(), (5,))) is Tagged
    loss = exact_derivatives(lambda x: norm_loss(x.as_subclass(Tagged)).as_subclass(torch.Tensor))
    expected = derivative(exact_derivatives(norm_loss), "FFF", directions_for(x))(x)
    assert_close(derivative(loss, "AAA", directions_for(x))(x), expected)


@pytest.mark.parametrize(
    ("order", "backend"),
    [("RF", "aot_eager"), ("FF", "aot_eager"), ("AF", "aot_eager"), ("AAA", "eager")],
)
def test_compiled(order, backend):
    x = randn(3, 5)
    directions = [direction.clone() for direction in directions_for(x)]
    inner = order.lstrip("A")
    torch.compiler.reset()
    compiled = torch.compile(
        derivative(norm_loss, inner, directions), backend=backend, fullgraph=True
    )
    outer = "A" * (len(order) - len(inner))
    with exact_derivatives():
        if outer == "A":  # without create_graph, which AOTAutograd refuses
            leaf = x.clone().requires_grad_()
            actual = (torch.autograd.grad(compiled(leaf), leaf)[0] * directions[1]).sum()
        else:
            actual = derivative(compiled, outer, directions)(x)
        assert_close(actual, derivative(norm_loss, "F" * len(order), directions)(x))


# torch 2.6 lets no model enter a mode inside a cond.
@pytest.mark.parametrize("is_compiled", [False, True] if torch.__version__ >= "2.13" else [True])
def test_a_norm_inside_cond(is_compiled):
    norm, x = nn.LayerNorm(8), torch.rand(2, 8, requires_grad=True)

    def branched(x):
        return torch.cond(x.sum() > 0, lambda x: norm(x), lambda x: x.sin(), (x,))

    def value_and_gradient(function):
        out = function(x)
        return out, torch.autograd.grad(out.sin().sum(), x)

    expected = value_and_gradient(norm)
    torch.compiler.reset()
    if is_compiled:
        with replace_sdpa():
            actual = value_and_gradient(
                torch.compile(branched, backend="aot_eager", fullgraph=True)
            )
    else:
        exact_derivatives(norm)
        actual = value_and_gradient(branched)
    assert_close(actual, expected)


def test_a_traced_forward_pass_keeps_its_gradient():
    x = randn(3, 5, requires_grad=True)
    graph = make_fx(exact_derivatives(norm_loss))(x)
    assert_close(torch.autograd.grad(graph(x), x), torch.autograd.grad(norm_loss(x), x))


def test_a_decomposed_batch_norm():
    x = randn(5, 3)
    program = torch.export.export(nn.BatchNorm1d(3).double(), (x,)).run_decompositions({})
    module = exact_derivatives(program.module())

    def loss(x):
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        return (func.functional_call(module, buffers, x) + 0.3).sin().sum()

    expected = exact_derivatives(
        lambda x: (F.batch_norm(x, None, None, training=True) + 0.3).sin().sum()
    )
    assert_close(*[derivative(f, "RF", directions_for(x))(x) for f in (loss, expected)])


def test_an_exported_program_holds_torchs_layer_and_can_be_made_exact():
    model = exact_derivatives(nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5)).double())
    x = randn(3, 5)
    program = torch.export.export(model, (x,), strict=False)
    assert "layer_norm" in program.graph_module.code
    assert program.state_dict.keys() == model.state_dict().keys()
    module = exact_derivatives(program.module())
    assert not wrong_orders(lambda x: module(x).sin().sum(), x, ["RF", "FF", "AAA"])
