"""Each layer of the table is right under `exact_derivatives`, and is needed."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

from flash_attn_func import exact_derivatives
from flash_attn_func._exact.table import LAYERS

from ..support.differences import (
    SECOND_ORDERS,
    THIRD_ORDERS,
    WITH_AUTOGRAD,
    WITH_VMAP_INSIDE,
    derivative,
    directions_for,
    wrong_orders,
)
from ..support.tools import randn
from .census import IN_THE_TABLE, MENDED_IN_2_16, SHAPE, SOUND, loss_of, results_of, spread

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

EVERY_ORDER = ["F", "R", *SECOND_ORDERS, *THIRD_ORDERS, *WITH_AUTOGRAD, *WITH_VMAP_INSIDE]
TELLING_ORDERS = ["F", "FF", "RF", "FR", "RFR", "RFF", "AAA", "AD", "DB", "FJ", "RV"]
NOT_DEFERRED = "cross_entropy_loss, with positions"
CALLS = [(name, index) for name, calls in IN_THE_TABLE.items() for index in range(len(calls))]


def served(name, orders):
    """One entry does not keep its logits for a third derivative that only autograd would ask."""
    return [x for x in orders if name != NOT_DEFERRED or x not in ("AAA", "AAR")]


@pytest.fixture
def x():
    return randn(*SHAPE)


def test_the_census_has_the_entries_of_the_table():
    operators = [name.split(",")[0] for name in IN_THE_TABLE]
    assert operators == [layer.operators.split()[0] for layer in LAYERS]


@pytest.mark.parametrize(("name", "index"), CALLS)
def test_derivatives_match_differences(name, index, x):
    loss = exact_derivatives(loss_of(IN_THE_TABLE[name][index]))
    assert not wrong_orders(loss, x, served(name, TELLING_ORDERS if index else EVERY_ORDER))


def fails(loss, x, order):
    try:
        return bool(wrong_orders(loss, x, [order]))
    except RuntimeError:
        return True


@pytest.mark.parametrize("name", IN_THE_TABLE)
def test_some_torch_needs_the_entry(name, x):
    loss = loss_of(IN_THE_TABLE[name][0])
    is_needed = any(fails(loss, x, order) for order in TELLING_ORDERS)
    assert is_needed or (name in MENDED_IN_2_16 and torch.__version__ > "2.13.0")


@pytest.mark.parametrize("name", SOUND)
def test_other_layers_need_no_entry(name, x):
    assert not wrong_orders(loss_of(SOUND[name]), x, TELLING_ORDERS)


@pytest.mark.parametrize(("name", "index"), CALLS)
def test_a_formula_gives_torchs_value_layout_and_gradient(name, index, x):
    layer = IN_THE_TABLE[name][index]

    def results(x):
        return func.vjp(lambda x: results_of(layer, x), x)[0]

    with exact_derivatives(), forward_ad.dual_level():  # few layers are left to torch in this order
        leaf = x.clone().requires_grad_()
        dual = forward_ad.make_dual(leaf, x)
        actual = [forward_ad.unpack_dual(y).primal for y in results(dual)]
        (gradient,) = torch.autograd.grad(func.vjp(loss_of(layer), dual)[0], leaf)
    expected = results_of(layer, x)
    assert_close(actual, expected)
    assert [y.is_contiguous() for y in actual] == [y.is_contiguous() for y in expected]
    assert_close(gradient, torch.autograd.grad(loss_of(layer)(x.requires_grad_()), x)[0])


@pytest.mark.parametrize(("name", "index"), CALLS)
def test_first_order_keeps_torchs_bits(name, index, x):
    layer, x = IN_THE_TABLE[name][index], x.float()

    def run(context):
        leaf = x.clone().requires_grad_()
        with context():
            with torch.no_grad():
                inferred = results_of(layer, leaf)
            loss = loss_of(layer)(leaf)
            found = [inferred, loss, torch.autograd.grad(loss, leaf)]
            # torch.func cannot run the first, and rounds the others differently from autograd.
            if name not in ("ctc_loss", "det", "scatter_reduce"):
                found += [func.grad(loss_of(layer))(point) for point in (x, leaf)]
        return found

    assert_close(run(exact_derivatives), run(nullcontext), rtol=0, atol=0)


@pytest.mark.parametrize("name", IN_THE_TABLE)
def test_vmap_over_points_and_directions(name):
    """Four of each, which is also the size of the matrices."""
    loss = exact_derivatives(loss_of(IN_THE_TABLE[name][0]))
    points, directions = randn(2, 4, *SHAPE)
    for order in ["F", "FR", "RF", "RR"]:

        def along(x, direction, order=order):
            return derivative(loss, order, [direction, direction])(x)

        mapped = func.vmap(func.vmap(along, (None, 0)), (0, None))(points, directions)
        assert_close(
            mapped[[0, 3], [2, 1]],
            torch.stack([along(points[0], directions[2]), along(points[3], directions[1])]),
        )
    assert not wrong_orders(
        lambda x: func.vmap(loss)(x).prod(), points[:2], served(name, ["A", "AA", "AAA"])
    )


def test_per_sample_gradients_with_mapped_labels():
    weight, points = randn(6, requires_grad=True), randn(3, *SHAPE)
    labels = torch.randint(4, (3, 2, 6))

    def loss(weight, x, labels):
        return F.cross_entropy(F.layer_norm(x, (6,), weight), labels)

    def penalty(weight):
        gradients = func.vmap(func.grad(exact_derivatives(loss)), (None, 0, 0))
        return gradients(weight, points, labels).square().sum()

    assert not wrong_orders(penalty, weight.detach(), ["A", "AA"])


def test_the_third_derivative_that_is_not_served_raises(x):
    with pytest.raises(RuntimeError, match="grad_input must be contiguous"):
        wrong_orders(exact_derivatives(loss_of(IN_THE_TABLE[NOT_DEFERRED][0])), x, ["AAA"])


@pytest.mark.parametrize("name", [name for name in IN_THE_TABLE if name != NOT_DEFERRED])
def test_derivatives_of_a_backward_pass_that_come_unannounced(name, x):
    loss = exact_derivatives(lambda x: torch.stack([loss_of(IN_THE_TABLE[name][0])(x)] * 2).sin())
    weights, (direction, *_) = randn(2), directions_for(x)
    _, pullback = func.vjp(loss, x)
    assert_close(func.jvp(pullback, (weights.cos(),), (weights,))[1], pullback(weights))

    def penalty(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        rows = torch.eye(2, dtype=x.dtype)
        (jacobian,) = torch.autograd.grad(
            loss(x), x, rows, create_graph=True, is_grads_batched=True
        )
        return (jacobian[0] * direction).sum()

    expected = derivative(lambda x: loss(x)[0], "RRR", [direction] * 3)(x)
    assert_close(derivative(penalty, "AA", [direction] * 2)(x), expected)


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "instance_norm"])
def test_autograd_nested_in_a_lone_func_grad_is_right_or_raises(name, x):
    loss = exact_derivatives(loss_of(IN_THE_TABLE[name][0]))
    assert not wrong_orders(loss, x, ["RA"])
    with pytest.raises(NotImplementedError, match="third derivative"):
        wrong_orders(loss, x, ["RAA"])


SPECTRA = {
    "eig": lambda x: torch.linalg.eig(spread(x)).eigenvectors.abs(),
    "eigvals": lambda x: torch.linalg.eigvals(spread(x)),
    "eigh": lambda x: torch.linalg.eigh(spread(x) + spread(x).mT).eigenvectors.square(),
    "eigvalsh": lambda x: torch.linalg.eigvalsh(spread(x) + spread(x).mT),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_no_derivative_of_a_spectrum_is_silently_wrong(name, x):
    loss = loss_of(SPECTRA[name])
    for order in EVERY_ORDER:
        try:
            wrong = wrong_orders(exact_derivatives(loss), x, [order])
        except RuntimeError:  # which includes NotImplementedError
            assert fails(loss, x, order)
        else:
            assert all(math.isnan(value) for value, _ in wrong.values()), order


def test_equal_eigenvalues_give_the_right_derivative_or_nan():
    def squares(x):
        return torch.linalg.eigvalsh(x).square().sum()

    def slope_of_the_top(x):
        return func.jvp(lambda x: torch.linalg.eigvalsh(x)[-1], (x,), (ones,))[1]

    swap, ones = 1 - torch.eye(2), torch.full((3, 3), 10.0)
    with exact_derivatives():
        product = func.jvp(func.grad(squares), (torch.eye(2),), (swap,))[1]
        curvature = func.jvp(slope_of_the_top, (torch.tensor([1.0, 1, 3]).diag(),), (ones,))[1]
    assert_close(torch.where(product.isnan(), 2 * swap, product), 2 * swap)
    assert_close(curvature, torch.tensor(200.0))
