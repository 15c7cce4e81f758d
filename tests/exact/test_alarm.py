"""If nothing has taken a model over, a wrong derivative of a layer near attention warns."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from flash_attn_func import _warnings, exact_derivatives, flash_attn_func, replace_sdpa

from ..support.differences import derivative, directions_for
from ..support.tools import randn

WRONG_FOR_A_NORM = ["RF", "AF", "AD", "FF", "RFR", "AFR", "RRR", "AAA"]
RIGHT_FOR_A_NORM = ["F", "R", "A", "FR", "RR", "AA", "AR"]


@pytest.fixture(autouse=True)
def _nothing_has_warned(monkeypatch):
    monkeypatch.setattr(_warnings, "warned", set())


class Block(nn.Module):
    def __init__(self, before, after=None):
        super().__init__()
        self.linear, self.before, self.after = nn.Linear(4, 4), before, after or nn.Identity()

    def forward(self, x):
        heads = self.before(self.linear(x)).unsqueeze(2)
        return self.after(flash_attn_func(heads, heads, heads)).sin().sum()


def warnings_of(function, order):
    x = randn(2, 4, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            derivative(function, order, directions_for(x))(x)
    return [str(w.message) for w in caught if "exact_derivatives" in str(w.message)]


NORMS = {
    "a module": (nn.LayerNorm(4), "LayerNorm"),
    "a function": (lambda x: F.layer_norm(x, (4,)), "LayerNorm"),
    "InstanceNorm": (nn.InstanceNorm1d(4), "InstanceNorm"),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("order", WRONG_FOR_A_NORM)
def test_it_names_the_layer_once(name, order):
    norm, expected = NORMS[name]
    try:
        (message,) = warnings_of(Block(norm).double(), order)
    except RuntimeError as error:  # torch 2.16 itself refuses one of these
        message, expected = str(error), "batch_norm does not support 3rd+ order"
    assert expected in message


@pytest.mark.parametrize("order", ["RF", "AF", "AD", "F", "D"])
def test_a_norm_after_the_attention(order):
    model = Block(nn.Tanh(), nn.LayerNorm(4)).double()
    assert len(warnings_of(model, order)) == len(order) - 1


def test_a_norm_after_the_attention_with_no_graph():
    model = Block(nn.Identity(), nn.LayerNorm(4)).double()
    with torch.no_grad():
        assert len(warnings_of(model, "FF")) == 1


@pytest.mark.parametrize("order", ["RR", "AA"])
def test_weight_norm_is_wrong_sooner(order):
    model = Block(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))).double()

    def loss(v):
        weights = {"before.parametrizations.weight.original1": v[0]}
        return torch.func.functional_call(model, weights, torch.ones_like(v).cumsum(1))

    (message,) = warnings_of(loss, order)
    assert "weight norm" in message


@pytest.mark.parametrize("order", ["FJ", "RV"])
def test_a_backward_pass_under_vmap_is_wrong_only_in_the_weight(order):
    model = Block(nn.LayerNorm(4)).double().requires_grad_(False)
    assert not warnings_of(model, order)
    assert warnings_of(
        lambda x: torch.func.functional_call(model, {"before.weight": x[0, 0]}, x), order
    )


@pytest.mark.parametrize("order", RIGHT_FOR_A_NORM)
def test_no_warning_in_an_order_that_is_right(order):
    assert not warnings_of(Block(nn.LayerNorm(4)).double(), order)


def test_no_warning_for_the_double_backward_trick():
    model, x = Block(nn.LayerNorm(4)).double(), randn(2, 4, 4)
    torch.autograd.functional.hvp(model, x, x)
    assert not _warnings.warned


SAFE = {
    "RMSNorm": lambda: Block(nn.RMSNorm(4)).double(),
    "BatchNorm in evaluation": lambda: Block(nn.BatchNorm1d(4)).double().eval(),
    "an exact model": lambda: exact_derivatives(Block(nn.LayerNorm(4)).double()),
    "an exact norm": lambda: Block(exact_derivatives(nn.LayerNorm(4))).double(),
    "a block": lambda: replace_sdpa()(Block(nn.LayerNorm(4)).double().forward),
}


@pytest.mark.parametrize("name", SAFE)
@pytest.mark.parametrize("order", ["RF", "AF", "FF", "AAA"])
def test_no_warning_where_all_is_right(name, order):
    assert not warnings_of(SAFE[name](), order)
