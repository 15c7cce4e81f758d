"""The recipes, run from their page, give the values of math SDPA, loops and `torch.autograd`."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from ..support.manual import run_blocks


@pytest.fixture(autouse=True)
def _in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def run(recipe):
    return run_blocks("docs/recipes.md", "Recipes", recipe)


def plain_model(params, x):
    qkv = F.linear(x, params["qkv.weight"], params["qkv.bias"]).view(*x.shape[:2], 3, 4, 8)
    with sdpa_kernel(SDPBackend.MATH):
        heads = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
    hidden = heads.transpose(1, 2).flatten(2).tanh()
    return F.linear(hidden, params["head.weight"], params["head.bias"]).mean((1, 2))


def plain_loss(params, x, y):
    return (plain_model(params, x) - y).square().mean()


def leaves(params):
    return {name: p.clone().requires_grad_() for name, p in params.items()}


def gradients(value, params):
    found = torch.autograd.grad(value, [*params.values()], create_graph=True, allow_unused=True)
    return dict(zip(params, found, strict=True))


def accumulated(model):
    return {name: p.grad for name, p in model.named_parameters()}


def test_per_sample_gradients():
    page = run("Per-sample gradients")
    params = leaves(page.params)
    for i, (x, y) in enumerate(zip(page.x, page.y, strict=True)):
        actual = {name: stacked[i] for name, stacked in page.per_sample.items()}
        assert_close(actual, gradients(plain_loss(params, x[None], y), params))


def test_hessian_vector_products():
    page = run("Hessian-vector products")
    params = leaves(page.params)
    gradient = gradients(plain_loss(params, page.x, page.y), params)
    slope = sum((gradient[name] * page.direction[name]).sum() for name in params)
    assert_close((page.gradient, page.hvp), (gradient, gradients(slope, params)))


def test_gradient_penalty():
    page = run("A gradient penalty")
    params, penalty = leaves(page.params), 0
    for x in page.x:
        point = leaves({"x": x[None]})
        slope = gradients(plain_model(params, point["x"]), point)["x"]
        penalty = penalty + (slope.norm() - 1) ** 2 / len(page.x)
    assert_close(page.penalty, penalty)
    assert_close(accumulated(page.model), gradients(penalty, params))


def test_maml():
    page = run("MAML")
    params, losses = leaves(page.params), []
    for x, y, query_x, query_y in zip(*page.supports, *page.queries, strict=True):
        step = gradients(plain_loss(params, x, y), params)
        adapted = {name: params[name] - 0.1 * step[name] for name in params}
        losses.append(plain_loss(adapted, query_x, query_y))
    assert_close(page.meta_gradient, gradients(sum(losses) / len(losses), params))


def test_laplacian():
    page = run("A Laplacian")
    params = leaves(page.params)
    point = leaves({"x": page.x})
    # The samples are independent, so one backward pass serves a coordinate of each.
    slopes = gradients(plain_model(params, point["x"]).sum(), point)["x"].flatten(1)
    expected = sum(
        gradients(slopes[:, i].sum(), point)["x"].flatten(1)[:, i] for i in range(slopes.shape[1])
    )
    assert_close(page.laplacians, expected)
    page.laplacians.square().sum().backward()
    assert_close(accumulated(page.model), gradients(expected.square().sum(), params))
