"""`replace_sdpa(model)` and `exact_derivatives(model)` hold just where the model runs."""

import copy
import gc
import inspect
import io
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd.function import BackwardCFunction
from torch.testing import assert_close
from torch.utils.checkpoint import _CheckpointFrame, checkpoint

from flash_attn_func import exact_derivatives, replace_sdpa

from ..support.differences import derivative, directions_for, wrong_orders
from ..support.tools import Calls, randn
from .test_replace_sdpa import CHECKPOINTS, Recomputed


def attend(x, dropout=0.0):
    heads = F.layer_norm(x, x.shape[-1:])[:, None]
    return F.scaled_dot_product_attention(heads, heads.sin(), heads, dropout_p=dropout)[:, 0]


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x, scale=1.0):
        return self.norm(x + scale * attend(self.linear(x)))

    def encode(self, x):
        return attend(x)


class Runs(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def model():
    return replace_sdpa(nn.Sequential(Part(), Part()).double())


@pytest.fixture
def x():
    return randn(2, 3, 4)


def loss_of(function):
    return lambda x: (function(x) + 0.3).sin().sum()


def assert_taken_over(function, x):
    assert not wrong_orders(loss_of(function), x, ["RF", "AAA"])


def uses_ours(function, x):
    with Calls() as calls:
        function(x)
    return bool(calls.counts)


def test_it_returns_the_model_with_its_type_state_and_signature():
    model = Part()
    state, signature = copy.deepcopy(model.state_dict()), inspect.signature(model.forward)
    assert replace_sdpa(model) is model
    assert (type(model), type(model.norm)) == (Part, nn.LayerNorm)
    assert_close(model.state_dict(), state)
    assert inspect.signature(model.forward) == signature


WAYS_TO_RUN = {
    "call": lambda model: model,
    "forward": lambda model: model[0].forward,
    "a part": lambda model: model[1],
    "a norm": lambda model: model[1].norm,
    "a method": lambda model: model[0].encode,
    "functional_call": lambda model: (
        lambda x: func.functional_call(model, dict(model.named_parameters()), x)
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_every_way_to_run_it(way, model, x):
    assert_taken_over(WAYS_TO_RUN[way](model), x)


def test_in_another_thread(model, x):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_taken_over, model, x).result()


def test_a_hook_is_covered(x):
    with pytest.warns(FutureWarning, match="weight_norm"):
        layer = exact_derivatives(nn.utils.weight_norm(nn.Linear(4, 4).double()))

    def loss(v):
        return func.functional_call(layer, {"weight_v": v}, x).sin().sum()

    assert not wrong_orders(loss, randn(4, 4), ["RR", "RF"])


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_a_copy_is_taken_over_and_runs_its_own_weights(duplicate, model, x):
    twin, expected = duplicate(model), model(x)
    nn.init.zeros_(model[0].linear.weight)
    assert_close(twin(x), expected)
    assert_taken_over(twin, x)
    assert not uses_ours(replace_sdpa(twin, undo=True), x)
    assert uses_ours(model, x)


@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_itself(duplicate, x):
    original = replace_sdpa(Runs(torch.sin))
    twin = duplicate(original)
    twin.function = attend
    assert_close(original(x), x.sin())
    assert_close(twin(x), attend(x))
    assert_taken_over(twin, x)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)).double(),
        lambda: nn.utils.parametrizations.weight_norm(replace_sdpa(nn.Linear(4, 4))).double(),
        lambda: torch.fx.symbolic_trace(Runs(attend)),
    ],
)
def test_modules_that_copy_themselves(build, x):
    twin = copy.deepcopy(replace_sdpa(nn.Sequential(build(), nn.LayerNorm(4).double())))
    gc.collect()
    assert_taken_over(twin[0], x)


def test_a_stored_method_is_copied_with_its_module(x):
    holder = Runs(None)
    holder.part = replace_sdpa(Part().double())
    holder.function, holder.part.stored = holder.part.forward, holder.part.forward
    twin = copy.deepcopy(holder)
    (twin(x) + twin.part.stored(x)).sin().sum().backward()
    assert holder.part.linear.weight.grad is None
    assert twin.part.linear.weight.grad is not None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_another_method_is_copied_with_its_module_in_any_order(duplicate):
    model = exact_derivatives(Part())
    encode, twin = duplicate([model.encode, replace_sdpa(model)])
    assert encode._owner() is twin


@pytest.mark.skipif(torch.__version__ < "2.13", reason="forward must be a function for Dynamo")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_so_is_forward(duplicate, x):
    model = exact_derivatives(Part().double())
    forward, twin = duplicate([model.forward, replace_sdpa(model)])
    forward(x).sin().sum().backward()
    assert model.linear.weight.grad is None
    assert twin.linear.weight.grad is not None
    assert_taken_over(MethodType(twin.forward.__func__, twin), x)


def test_a_shallow_copy_of_a_graph_module(x):
    assert_taken_over(copy.copy(replace_sdpa(torch.fx.symbolic_trace(Runs(attend)))), x)


def test_a_generator_is_covered_for_each_of_its_steps(x):
    class Sampler(nn.Module):
        def steps(self, x):
            yield attend(x)
            yield attend(x)

    model = replace_sdpa(Sampler())
    assert_taken_over(lambda x: sum(model.steps(x)), x)
    assert not any(uses_ours(attend, x) for _ in model.steps(x))


def test_a_module_that_takes_the_dict_of_another_runs_itself(x):
    class Other(Part):
        def forward(self, x):
            return attend(x)

    other = object.__new__(Other)
    vars(other).update(vars(replace_sdpa(Part().double())))
    assert_close(other(x), attend(x))
    assert_taken_over(other, x)


def test_methods_of_every_kind(x):
    class Mixin:
        def inherited(self, x):
            return attend(x)

    class Density(Mixin, nn.Module):
        def log_prob(self, x):
            return attend(x)

        static = staticmethod(attend)

    model = replace_sdpa(Density())
    for method in (model.inherited, model.log_prob, model.static):
        assert_taken_over(method, x)


@pytest.mark.filterwarnings("ignore:replace_sdpa cannot reach")
def test_attention_that_returns_its_weights_is_exact_too(x):
    attention = replace_sdpa(nn.MultiheadAttention(4, 2).double())
    assert not wrong_orders(loss_of(lambda x: attention(x, x, x)[0]), x, ["AD"])


def test_undoing_leaves_no_trace(x):
    model = nn.Sequential(Part(), nn.TransformerEncoderLayer(4, 2, 4)).double()
    model[0].forward = own = lambda x: attend(x)

    def state():
        return [(set(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]

    before = state()
    exact_derivatives(replace_sdpa(replace_sdpa(model)))
    assert_taken_over(model[0].forward, x)
    assert not uses_ours(replace_sdpa(model, undo=True), x)
    assert_taken_over(model[0].norm, x)
    exact_derivatives(model, undo=True)
    assert state() == before
    assert model[0].forward is own


def test_nothing_else_is_touched(x):
    def state():
        owners = torch.Tensor, nn.Module, nn.MultiheadAttention, _CheckpointFrame, BackwardCFunction
        return [dict(vars(owner)) for owner in (*owners, torch.autograd.Variable, F)]

    def check(x):
        assert state() == before
        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(uses_ours, attend, x).result()
        return x

    before = state()
    replace_sdpa(Runs(check))(x)
    replace_sdpa(Part())
    assert not uses_ours(Part().double(), x)
    assert not torch.overrides.has_torch_function((x,))


def test_it_is_freed_without_the_collector(x):
    gc.disable()
    try:
        model = replace_sdpa(Part().double())
        model(x).sum().backward()
        forward, reference = model.forward, weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()
    with pytest.raises(ReferenceError, match="keep the model"):
        forward(x)


def test_an_interrupt_at_any_call_leaves_no_mode(x):
    model = replace_sdpa(Runs(nn.LayerNorm(4).double()))
    count = 0
    while True:
        count += 1
        remaining = iter(range(count))

        def interrupt(frame, event, argument, remaining=remaining):
            if next(remaining, None) is None:
                raise KeyboardInterrupt

        try:
            sys.settrace(interrupt)
            model(x)
            break
        except KeyboardInterrupt:
            assert not torch.overrides.has_torch_function((x,))
        finally:
            sys.settrace(None)
    assert count > 20


def dropout_gradient(function):
    torch.manual_seed(0)
    x = randn(2, 2, 6, 4, requires_grad=True)
    loss = replace_sdpa(Runs(function))(x).sum()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    return x.grad


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "name",
    ["reentrant", "non-reentrant", "nested reentrant", "nested non-reentrant", "nested mixed"],
)
def test_a_checkpoint_of_a_bare_function_draws_the_same_mask(name):
    from .test_replace_sdpa import block

    assert_close(dropout_gradient(CHECKPOINTS[name]), dropout_gradient(block))


def test_a_function_whose_rerun_is_out_of_reach_refuses_dropout():
    with pytest.raises(NotImplementedError, match="Move the attention into a method"):
        dropout_gradient(CHECKPOINTS["third party"])


def test_such_a_function_can_rerun_a_part(x):
    part = replace_sdpa(Runs(lambda x: attend(x, 0.4)))
    gradients = []
    for function in (part, lambda x: Recomputed.apply(part, torch.get_rng_state(), x)):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(function(x.requires_grad_()).sin().sum(), x)
    assert_close(*gradients)


@pytest.mark.parametrize("place", ["inside", "around"])
def test_third_order_through_a_checkpoint(place, x):
    def recomputed(function):
        return lambda x: checkpoint(function, x, use_reentrant=False)

    plain = replace_sdpa(Runs(attend))
    model = replace_sdpa(Runs(recomputed(attend))) if place == "inside" else recomputed(plain)
    actual, expected = (
        derivative(loss_of(function), order, directions_for(x))(x)
        for function, order in ((model, "AAA"), (plain, "FFF"))
    )
    assert_close(actual, expected)


def test_a_model_that_takes_derivatives_itself_under_no_grad(x):
    def curvature(x):
        return derivative(loss_of(lambda x: F.layer_norm(x, (4,))), "FF", directions_for(x))(x)

    with torch.no_grad():
        assert_close(exact_derivatives(Runs(curvature))(x), exact_derivatives(curvature)(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_exact_derivatives_keeps_the_inference_fast_path(is_frozen):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval().requires_grad_(not is_frozen)
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    model = Runs(lambda x: encoder(x, src_key_padding_mask=padding))
    model.encoder = encoder
    with torch.set_grad_enabled(is_frozen):
        expected = model(x)
        assert torch.equal(exact_derivatives(model)(x), expected)
    assert not expected[padding].any()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.filterwarnings("ignore:flash_attn_func leaves nested tensors")
@torch.no_grad()
def test_nested_input_goes_to_torch():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    sequences = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)])
    expected = layer(sequences).unbind()
    assert_close(replace_sdpa(layer)(sequences).unbind(), expected)


def compiled_code(function, *args, **options):
    """The result, and the code of each graph with its subgraphs."""
    graphs = []

    def backend(graph, _):
        graphs.append(
            "".join(m.code for m in graph.modules() if isinstance(m, torch.fx.GraphModule))
        )
        return graph.forward

    torch.compiler.reset()
    return torch.compile(function, backend=backend, **options)(*args), graphs


COMPILED = {
    "the model": lambda model: model,
    "its forward": lambda model: model.forward,
    "a function around it": lambda model: lambda x: model(x.sin()),
    "a checkpoint around it": lambda model: (
        lambda x: checkpoint(model, x.sin(), use_reentrant=False)
    ),
    "its tangent": lambda model: lambda x: func.jvp(model, (x,), (x.cos(),))[1],
}


@pytest.mark.parametrize("name", COMPILED)
def test_it_compiles_to_one_graph(name, model, x):
    function = COMPILED[name](model)
    # torch 2.6 lets no mode be entered inside a compiled checkpoint, and runs that eagerly.
    is_whole = torch.__version__ >= "2.13" or "checkpoint" not in name
    actual, graphs = compiled_code(function, x, fullgraph=is_whole)
    code = "".join(graphs)
    assert not is_whole or (code.count("heads_first_attention("), code.count("exact_layer(")) == (
        2,
        4,
    )
    assert_close(actual, function(x))
    assert not torch.overrides.has_torch_function((x,))


@pytest.mark.parametrize("training", [True, False])
def test_a_compiled_torch_layer_leaves_its_fast_path(training):
    layer = replace_sdpa(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)).train(training)
    x = torch.randn(2, 5, 8)
    with torch.set_grad_enabled(training):
        actual, (code,) = compiled_code(layer, x, fullgraph=True)
        assert_close(actual, layer(x))
    assert "heads_first_attention" in code


def test_a_model_that_is_compiled_already(x):
    model = replace_sdpa(torch.compile(Part().double(), backend="eager"))
    assert_taken_over(model._orig_mod, x)


def test_a_graph_break_inside(x):
    def broken(x):
        x = attend(x)
        torch._dynamo.graph_break()
        return attend(x)

    model = replace_sdpa(nn.Sequential(Runs(broken), Part().double()))
    actual, graphs = compiled_code(model, x)
    assert "".join(graphs).count("heads_first_attention(") == 3
    assert_close(actual, model(x))
    assert not torch.overrides.has_torch_function((x,))


def test_parts_that_are_compiled_one_by_one_share_a_graph(x):
    model, graphs = replace_sdpa(nn.Sequential(*[Part() for _ in range(3)]).double()), []
    expected = model(x.requires_grad_())

    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    for part in model:
        part.compile(backend=backend, fullgraph=True)
    assert_close(model(x), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("take_over", [replace_sdpa, exact_derivatives])
def test_bad_arguments(take_over):
    for model in ("gpt2", nn.LayerNorm, [nn.LayerNorm(4)]):
        with pytest.raises(TypeError, match=r"model must be an nn\.Module or a function, got"):
            take_over(model)
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got"):
        take_over(undo=True)

    class OnlyCalled(nn.Module):
        def __call__(self, x):
            return attend(x)

    with pytest.raises(TypeError, match="OnlyCalled has only a __call__"):
        take_over(OnlyCalled())
