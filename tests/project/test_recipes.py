"""The recipes, run from their page, match central differences of a model written out by hand."""

import pytest
import torch
import torch.nn.functional as F

from ..support.differences import STEP
from ..support.manual import run_blocks

pytestmark = pytest.mark.filterwarnings("error:.*wrong higher derivatives")


@pytest.fixture(autouse=True)
def _in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def run(recipe):
    return run_blocks("docs/recipes.md", "Recipes", recipe)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-8)


def features(params, x):
    x = F.linear(x, params["0.weight"], params["0.bias"])
    normed = (x - x.mean(-1, True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
    normed = normed * params["1.norm.weight"] + params["1.norm.bias"]
    qkv = F.linear(normed, params["1.qkv.weight"], params["1.qkv.bias"])
    q, k, v = qkv.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    return x + ((q @ k.mT / 8**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)


def plain_model(params, x):
    return F.linear(features(params, x).tanh(), params["2.weight"], params["2.bias"]).mean((1, 2))


def plain_log_psi(params, x):
    return F.linear(features(params, x), params["2.weight"], params["2.bias"]).det().abs().log()


def plain_loss(params, x, y):
    return (plain_model(params, x) - y).square().mean()


def gradients(function, params):
    leaves = {name: p.detach().requires_grad_() for name, p in params.items()}
    return dict(zip(leaves, torch.autograd.grad(function(leaves), [*leaves.values()]), strict=True))


def input_gradients(model, params, x):
    """The samples are independent, so one backward pass serves them all."""
    return gradients(lambda point: model(params, point["x"]).sum(), {"x": x})["x"]


def difference(function, point, direction, step=STEP):
    ahead, behind = (
        function({name: point[name].detach() + shift * direction[name] for name in point})
        for shift in (step, -step)
    )
    if isinstance(ahead, dict):
        return {name: (ahead[name] - behind[name]) / (2 * step) for name in ahead}
    return (ahead - behind) / (2 * step)


def assert_is_the_gradient(gradient, function, params):
    direction = {name: torch.randn_like(p) for name, p in params.items()}
    slope = sum((gradient[name] * direction[name]).sum() for name in params)
    assert_close(slope, difference(function, params, direction).detach())


def accumulated(model):
    named = model.named_parameters()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named}


def laplacians_by_differences(model, params, x):
    total = 0
    for axis in torch.eye(x[0].numel()).view(-1, *x.shape[1:]):
        change = difference(
            lambda at: input_gradients(model, params, at["x"]), {"x": x}, {"x": axis}
        )
        total = total + (change * axis).sum((1, 2))
    return total


def assert_trains_rightly(model, compute):
    """`compute` has been checked already, and reads the model's own parameters."""
    params = {name: p.detach().clone() for name, p in model.named_parameters()}
    compute().sum().backward()

    def at(moved):
        model.load_state_dict(moved)
        return compute().sum()

    assert_is_the_gradient(accumulated(model), at, params)


def test_per_sample_gradients():
    page = run("Per-sample gradients")
    for i, (x, y) in enumerate(zip(page.x, page.y, strict=True)):
        actual = {name: stacked[i] for name, stacked in page.per_sample.items()}
        assert_is_the_gradient(actual, lambda p, x=x, y=y: plain_loss(p, x[None], y), page.params)


def test_gradient_norms_are_those_of_each_text_without_its_padding():
    page = run("Gradient norms of a transformers model")
    page.llama.set_attn_implementation("sdpa")
    for norm, tokens, mask in zip(page.norms, page.tokens, page.mask, strict=True):
        text = tokens[mask.bool()][None]
        slopes = torch.autograd.grad(page.llama(text, labels=text).loss, [*page.llama.parameters()])
        assert_close(norm, torch.cat([slope.flatten() for slope in slopes]).norm())


def test_hessian_vector_products():
    page = run("Hessian-vector products")

    def gradient(params):
        return gradients(lambda p: plain_loss(p, page.x, page.y), params)

    assert_close(page.gradient, gradient(page.params))
    assert_close(page.hvp, difference(gradient, page.params, page.direction))


def test_gradient_penalty():
    page = run("A gradient penalty")

    def penalty(params):
        slopes = input_gradients(plain_model, params, page.x)
        return (slopes.flatten(1).norm(dim=1) - 1).square().mean()

    assert_close(page.penalty, penalty(page.params))
    assert_is_the_gradient(accumulated(page.model), penalty, page.params)


def test_maml():
    page = run("MAML")

    def adapted_loss(params, x, y, query_x, query_y):
        step = gradients(lambda p: plain_loss(p, x, y), params)
        return plain_loss(
            {name: p - 0.1 * step[name] for name, p in params.items()}, query_x, query_y
        )

    def meta_loss(params):
        tasks = zip(*page.supports, *page.queries, strict=True)
        return torch.stack([adapted_loss(params, *task) for task in tasks]).mean()

    assert_is_the_gradient(page.meta_gradient, meta_loss, page.params)


def test_backward_through_a_jvp():
    page = run("Backward through a jvp")

    def consistency(params):
        rate = (input_gradients(plain_model, params, page.x) * page.velocity).sum((1, 2))
        return (plain_model(params, page.x) + 0.1 * rate - page.y).square().mean()

    assert_close(page.consistency, consistency(page.params))
    assert_is_the_gradient(accumulated(page.model), consistency, page.params)


def test_laplacian():
    page = run("A Laplacian")
    assert_close(page.laplacians, laplacians_by_differences(plain_model, page.params, page.x))
    assert_trains_rightly(page.model, lambda: torch.vmap(page.laplacian)(page.x).square())


def test_forward_laplacian():
    page = run("A forward Laplacian")
    assert_close(page.laplacians, laplacians_by_differences(plain_model, page.params, page.x))
    assert_trains_rightly(
        page.model, lambda: page.forward_laplacian(page.model, page.x)[2].square()
    )


def test_wavefunction():
    page = run("A wavefunction with a determinant")
    params = {name: p.detach() for name, p in page.log_psi.named_parameters()}
    slopes = input_gradients(plain_log_psi, params, page.x).square().sum((1, 2))
    laplacians = laplacians_by_differences(plain_log_psi, params, page.x)
    assert_close(page.energies, -(laplacians + slopes) / 2)
    assert_trains_rightly(page.log_psi, lambda: torch.vmap(page.kinetic_energy)(page.x))


def test_a_pinn():
    page, step = run("A PINN over a long sequence"), 1e-4
    u, points = page.u, page.points
    stencil = sum(u(points + x) - 2 * u(points) + u(points - x) for x in step * torch.eye(2))
    torch.testing.assert_close(page.laplacians, stencil / step**2, rtol=1e-4, atol=1e-6)
    assert page.embed.weight.grad.abs().sum() > 0
