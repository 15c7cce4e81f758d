"""`check_derivatives` finds planted faults, names them, and raises no false alarm."""

import contextlib
import copy
import dataclasses
import functools
import random
import re
from collections import UserDict, deque

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

from flash_attn_func import check_derivatives, exact_derivatives, flash_attn_func, replace_sdpa
from flash_attn_func.integrations.transformers import register

from ..integrations.test_diffusers import dit
from ..support.models import model_pair, padded_tokens

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

SECOND_ORDERS = ["jvp(jvp(f))", "jvp(grad(f))", "grad(jvp(f))", "grad(grad(f))"]


@pytest.fixture
def x():
    return torch.randn(3, 8)


def failures(*args, **kwargs):
    """By composition: its lines of the message."""
    with pytest.raises(AssertionError) as error:
        check_derivatives(*args, **kwargs)
    paragraphs = re.findall(r"^  (\S+)(.*(?:\n    .*)*)", str(error.value), re.MULTILINE)
    return dict(paragraphs)


def network(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 2))


def test_the_report_lists_every_composition(x):
    report = check_derivatives(network(), x)
    assert report.conclusive
    for name in ["jvp(f)", "grad(f)", *SECOND_ORDERS]:
        assert f" {name}" in str(report)
        assert f"vmap({name})" in str(report)
    assert "autograd.grad(autograd.grad(f))" in str(report)
    assert "in 114 variables of 5 tensors" in str(report)


def test_it_names_layer_norm_in_just_the_orders_that_are_wrong(x):
    model = network(nn.GELU(), nn.LayerNorm(8), nn.LayerNorm(8))
    found = failures(model, x)
    assert set(found) == {"jvp(jvp(f))", "grad(jvp(f))", "jvp(jacrev(f))", "grad(jacrev(f))"}
    assert all("layer_norm in LayerNorm 2" in lines for lines in found.values())
    assert check_derivatives(model, x, order=1).conclusive
    assert "autograd.grad(autograd.grad(autograd.grad(f)))" in failures(model, x, order=3)
    assert check_derivatives(exact_derivatives(model), x, order=3).conclusive


def test_it_varies_parameters():
    model = nn.Sequential(
        nn.Embedding(5, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    )
    for f in (model, lambda ids: model(ids)):
        found = failures(f, torch.arange(4))
        assert "differs from central differences" in found["grad(grad(f))"]
        assert "_weight_norm" in found["grad(grad(f))"]
        assert "raises NotImplementedError" in found["jvp(f)"]


def test_it_varies_parameters_that_are_too_large_for_most_trials():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.large = nn.Parameter(torch.randn(2**20 + 1))

        def forward(self, x):
            return x * (self.large * self.large.detach()).sum().div(1000).sin()

    assert "Tensor.detach in Model" in failures(Model(), torch.randn(2), order=1)["grad(f)"]


def sine_with(backward):
    class Sine(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x.sin()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def jvp(ctx, tangent):
            return tangent * ctx.saved_tensors[0].cos()

    Sine.backward = staticmethod(backward)
    return Sine.apply


def slightly_wrong(ctx, cotangent):
    return 1.002 * cotangent * ctx.saved_tensors[0].cos()


def with_a_constant_slope(ctx, cotangent):
    return cotangent * ctx.saved_tensors[0].cos().detach()


@pytest.mark.parametrize(
    ("backward", "composition"),
    [(slightly_wrong, "grad(f)"), (with_a_constant_slope, "grad(grad(f))")],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_names_a_function_with_a_wrong_rule(backward, composition, dtype, x):
    sine, norm = sine_with(backward), exact_derivatives(nn.LayerNorm(8, dtype=dtype))
    found = failures(lambda x: sine(norm(x - x.amax().detach())), x.to(dtype))
    assert "gives a wrong value: Sine.apply" in found[composition]
    assert "jvp(f)" not in found


def test_an_old_style_function(x):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @once_differentiable
        def backward(ctx, cotangent):
            return 2 * cotangent * ctx.saved_tensors[0]

    found = failures(lambda x: Square.apply(x.sin()), x)
    assert "setup_context" in found["grad(f)"]
    assert "raises: Square.apply" in found["grad(f)"]
    assert "autograd.grad(f)" not in found
    assert "Square.apply" in found["autograd.grad(autograd.grad(f))"]


def scaled_under_no_grad(x):
    with torch.no_grad():
        scale = x.square().mean()
    return x * scale


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: x * x.detach(), "Tensor.detach"),
        (lambda x: x * x.sum().item(), "Tensor.item"),
        (scaled_under_no_grad, "Tensor.square"),
    ],
)
def test_it_names_what_stops_a_gradient(f, name, x):
    assert f"stops the gradient: torch.{name}, at {__file__}" in failures(f, x)["grad(f)"]


def test_it_names_a_nan(x):
    found = failures(lambda x: (x[:, None] - x).square().sum(-1).sqrt(), x, order=1)
    assert "gives NaN or infinity: torch.Tensor.sqrt" in found["grad(f)"]


def test_it_finds_a_wrong_vmap_rule(x):
    class Centred(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x - x.mean()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, cotangent):
            return Centred.apply(cotangent)

        jvp = backward

        @staticmethod
        def vmap(info, in_dims, x):
            return Centred.apply(x), in_dims[0]

    found = failures(lambda x: Centred.apply(x.sin()), x, order=1)
    assert set(found) == {"vmap(jvp(f))", "vmap(grad(f))"}
    assert "Centred.apply" in found["vmap(jvp(f))"]


def attend(x):
    heads = x.view(1, 3, 2, 4)
    return flash_attn_func(heads, heads.sin(), heads, causal=True)


SOUND = {
    "casts": lambda x: F.softmax(x.float(), -1, dtype=torch.float32).to(torch.bfloat16).half(),
    "a constant in float32": lambda x: x.float() @ torch.linspace(0, 1, 16).view(8, 2),
    "a harmless detach": lambda x: (y := (x - x.amax().detach()).exp()) / y.sum(),
    "masked logits": lambda x: (
        x.sin().masked_fill(torch.eye(3, 8, dtype=torch.bool), -torch.inf),
        x.cos() + torch.eye(3, 8) * torch.finfo(torch.float32).min,
    ),
    "a linear function": lambda x: {"sum": [x.sum()], "label": x.argmax(), "name": "x"},
    "a legacy cast": lambda x: x.type(torch.FloatTensor).sin(),
    "dropout on a view": lambda x: F.dropout(x.T, 0.3).sin(),
    "complex numbers": lambda x: torch.fft.rfft(x.float()) ** 2,
    "an edit in place": lambda x: x.mul_(2).sin_(),
    "our attention": attend,
}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_false_alarm(name, dtype, x):
    assert check_derivatives(SOUND[name], x.to(dtype)).conclusive


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("bert", torch.float32)])
def test_no_false_alarm_on_a_transformers_model(name, dtype):
    model, _ = model_pair(name)
    assert check_derivatives(model.to(dtype), **padded_tokens("right")).conclusive


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, replace_sdpa])
def test_inside_a_block(context, x):
    with context():
        assert check_derivatives(network(), x + 1).conclusive


def test_it_leaves_the_model_and_the_generator_as_they_were(x):
    class Caching(nn.Module):
        def forward(self, x):
            if not hasattr(self, "table"):
                self.table = torch.ones_like(x).detach()
            return x * self.table

    model = exact_derivatives(network(nn.BatchNorm1d(8), nn.Dropout(0.3), Caching()))
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    parameters = list(model.parameters())
    for f in (model, lambda x: model(x)):
        assert "grad(jvp(f))" in str(check_derivatives(f, x)).split("Cannot tell")[0]
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(
        p is q and p.grad is None for p, q in zip(model.parameters(), parameters, strict=True)
    )
    assert torch.equal(torch.get_rng_state(), generator)
    assert model.training
    assert not hasattr(model[3], "table")


def test_it_finds_a_fault_beside_dropout_or_a_kink(x):
    assert "LayerNorm" in failures(network(nn.Dropout(0.3), nn.LayerNorm(8)), x)["grad(jvp(f))"]
    on_a_kink = nn.Sequential(nn.ReLU(), nn.LayerNorm(8))
    assert "LayerNorm" in failures(on_a_kink, x.relu())["grad(jvp(f))"]


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


WRONG_SINE = sine_with(slightly_wrong)
HIDING_PLACES = {
    "a dataclass": (lambda batch: WRONG_SINE(batch.x), Batch),
    "a UserDict": (lambda batch: WRONG_SINE(batch["x"]), lambda x: UserDict(x=x)),
    "a named result": (lambda top: WRONG_SINE(top.values), lambda x: x.topk(2)),
    "a distribution": (
        lambda x: (x.cos(), torch.distributions.Normal(WRONG_SINE(x), 1, False)),
        None,
    ),
    "a mostly masked result": (
        lambda x: WRONG_SINE(x).masked_fill(torch.arange(8) > 2, -1e9),
        None,
    ),
    "a tiny result": (lambda x: 1e-9 * WRONG_SINE(x), None),
    "a large input": (lambda x: WRONG_SINE(x / 1e4), lambda x: x * 1e4),
}


@pytest.mark.parametrize("name", HIDING_PLACES)
def test_a_fault_cannot_hide(name, x):
    f, wrap = HIDING_PLACES[name]
    assert "Sine.apply" in failures(f, x if wrap is None else wrap(x), order=1)["grad(f)"]


def test_every_detach_is_named_if_one_is_at_fault(x):
    def f(x):
        weights = (x - x.amax().detach()).softmax(-1)
        return weights * x.sin().detach()

    with pytest.raises(AssertionError) as error:
        check_derivatives(f, x, order=1)
    assert f"{__file__}:{f.__code__.co_firstlineno + 2}" in str(error.value)


def test_it_leaves_whatever_the_call_reaches_as_it_was(x):
    class Loss:
        def __init__(self):
            self.model, self.count = exact_derivatives(network(nn.BatchNorm1d(8))), torch.zeros(())

        def __call__(self, x, history, generator):
            self.count += 1
            history.append(x)
            return self.model(x * table()) + torch.rand((), generator=generator)

    table = functools.cache(lambda: torch.ones(8))
    loss, history, generator = Loss(), [], torch.Generator()
    before = copy.deepcopy([loss.model.state_dict(), generator.get_state()])
    check_derivatives(loss, x, history=history, generator=generator)
    assert_close([loss.model.state_dict(), generator.get_state()], before, rtol=0, atol=0)
    assert (loss.count, history, table().dtype) == (0, [], torch.float32)


def test_only_the_argument_moves(x):
    def f(z, target):
        return (z.sin() - target.detach() - x.detach()).square()

    assert check_derivatives(f, x, target=x).conclusive


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x * WRONG_SINE(self.weight)

    encode = forward


@pytest.mark.parametrize("name", ["forward", "encode"])
def test_a_method_of_an_exact_model_has_its_parameters_varied(name, x):
    model = exact_derivatives(Scaled())
    assert "Sine.apply" in failures(getattr(model, name), x, order=1)["grad(f)"]


def test_it_says_when_a_parameter_is_out_of_reach():
    weight = nn.Parameter(torch.randn(8))
    report = check_derivatives(functools.partial(WRONG_SINE, weight))
    assert "cannot be varied" in str(report)
    assert not report.conclusive


def test_a_weight_that_a_call_edits_stays_as_it_was():
    table = nn.Embedding(5, 4, max_norm=0.5).requires_grad_(False)
    table.history = deque()
    table.register_forward_hook(lambda module, args, out: module.history.append(out))
    before = table.weight.clone()
    with contextlib.suppress(AssertionError):  # torch.func refuses the edit
        check_derivatives(lambda x: table(torch.arange(5)) * x, torch.randn(4), order=1)
    assert torch.equal(table.weight, before)
    assert not table.history


def test_a_compiled_module_is_checked_uncompiled(x):
    assert check_derivatives(torch.compile(network(), backend="eager"), x, order=1).conclusive


def test_a_wrapper_that_forwards_attributes_to_a_compiled_module_is_itself_checked(x):
    class Wrapper(nn.Module):
        _orig_mod = nn.Linear(8, 8)

        def forward(self, x):
            return WRONG_SINE(x)

    assert "Sine.apply" in failures(Wrapper(), x, order=1)["grad(f)"]


def test_a_diffusers_model_keeps_its_config():
    model, latents, conditions = dit()
    config = dict(model.config)
    timestep = torch.tensor([0.3, 0.8])
    report = check_derivatives(
        replace_sdpa(model.eval()), latents.float(), timestep=timestep, **conditions
    )
    assert report.conclusive
    assert dict(model.config) == config


def only_in_float32(x):
    assert x.dtype is torch.float32
    return x.sin()


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: x * random.random(), "other results at each call"),
        (torch.relu, "a kink"),
        (only_in_float32, "in float64 f raises AssertionError"),
        (torch.abs, "a kink"),
        (torch.zeros_like, "constant"),
        (lambda x: torch.full_like(x, torch.nan), "constant"),
        (lambda x: x.sin() + 1e9, "rounds"),
        (lambda x: (x + torch.eye(3, 1) * -1e30).softmax(-1), "all masked"),
    ],
)
def test_it_says_when_it_cannot_tell(f, reason, x):
    report = check_derivatives(f, x.relu())
    assert not report.conclusive
    assert "Cannot tell" in str(report)
    assert reason in str(report)


def test_bad_arguments(x):
    with pytest.raises(TypeError, match="f must be a module or a function, got"):
        check_derivatives(x, x)
    with pytest.raises(ValueError, match="order must be at least 1, got 0"):
        check_derivatives(torch.sin, x, order=0)
    with pytest.raises(ValueError, match="nothing to vary"):
        check_derivatives(torch.sin, torch.arange(3))
    with pytest.raises(ValueError, match="must return a floating tensor"):
        check_derivatives(torch.argmax, x)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        check_derivatives(network(), x.T)


def distilgpt2(implementation):
    register()
    name = "distilbert/distilgpt2"
    return transformers.AutoModel.from_pretrained(name, attn_implementation=implementation)


TOKENS = torch.tensor([[464, 2068, 7586, 21831]])


def test_pretrained_distilgpt2_passes_with_us():
    assert check_derivatives(distilgpt2("func_attention"), TOKENS).conclusive


def test_pretrained_distilgpt2_has_layer_norm_named_without_us():
    assert "LayerNorm h.0.ln_1" in failures(distilgpt2("sdpa"), TOKENS)["grad(jvp(f))"]


def test_a_parameter_given_by_keyword_too_stays_constant_there():
    weight = nn.Parameter(torch.randn(3))
    report = check_derivatives(lambda x, target: (x * target.detach()).sin(), weight, target=weight)
    assert report.conclusive
