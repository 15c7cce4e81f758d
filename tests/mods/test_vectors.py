"""Short vectors in score and mask functions have torch's values, dtypes and derivatives."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flash_attn_func as fa

from ..support.compare import curvatures, gradients
from ..support.tools import Calls, qkv, randn, run_python
from .test_vocabulary import each_value, recorded_dtype

on_tiled = pytest.mark.usefixtures("_on_tiled")

# The rows of X - Y have ties of three and of two, and a zero.
X = torch.tensor([[1.5, 2.5, 0.5], [0.3, -1.2, 2.0], [1.0, -2.0, 0.25], [-0.7, 0.4, 0.9]]).double()
Y = torch.tensor(
    [[0.5, 1.5, -0.5], [1.1, 0.6, -0.4], [-1.0, -4.0, 0.25], [0.2, 2.0, -1.3]]
).double()
BOX = torch.tensor([1.7, 2.1, 3.3]).double()
CELL = torch.arange(9.0).double().view(3, 3).sin()
LAYER = torch.nn.Linear(3, 2).double().requires_grad_(False)


def unpacked(x, y):
    (a, b, c), (*_, last) = x - y, y
    return a * b.sin() + c * last + len(x) + sum(n * z for n, z in enumerate(x))


def wrapped_in_place(x, y):
    d = x - y
    d -= BOX * (d / BOX).round()
    total = torch.zeros_like(d)
    total += d.mul_(y[0])
    return total.square().sum()


def first_extremes(x, y):
    values, indices = (x - y).max(-1)
    return values * y[indices] + torch.min(x - y, dim=0, keepdim=True).values[0] ** 2


def transposed(x, y):
    first, _, (_, last) = torch.stack([x, y]).T
    return (first * last).sum() + (x[:, None] * y).mT[0, 1]


FUNCTIONS = {
    "squared distance": lambda x, y: (x - y).square().sum(-1),
    "sums": lambda x, y: torch.sum(x * y) * (x**3).mean(axis=0) + (x + y).prod(0, keepdim=True)[0],
    "extremes": lambda x, y: (
        (x - y).amax(-1) * x[0] + (y - x).amin() ** 2 + (x - y).max() * y.min()
    ),
    "first extremes": first_extremes,
    "places": lambda x, y: x[(x - y).argmax()] * y[(x - y).argmin(-1) - 3],
    "logsumexp": lambda x, y: (x * y).logsumexp(0),
    "norm": lambda x, y: (x - y).norm() * torch.norm(x, dim=-1) + torch.dist(x, y),
    "linalg": lambda x, y: torch.linalg.norm(x - y) * torch.linalg.vector_norm(y, 2, -1),
    "orders": lambda x, y: x.norm(p=1) * y.norm(3) + torch.linalg.norm(x - y, math.inf) * x[1],
    "directions": lambda x, y: F.normalize(x - y, dim=-1)[1] * F.cosine_similarity(x, y, dim=0),
    "products": lambda x, y: x.dot(y) * (x @ BOX) + torch.linalg.vecdot(x, y) + x @ CELL @ y,
    "matrices": lambda x, y: (CELL @ (x[:, None] * y) @ x).norm() + (x[None] @ CELL).sum((0, 1)),
    "cross": lambda x, y: torch.linalg.cross(x, y) @ BOX + x.cross(y, dim=0)[1],
    "a layer": lambda x, y: LAYER(x - y).tanh()[(x[0] > 0).long()],
    "logic": lambda x, y: x[0] * (x > y).all() + y[1] * (x < 0).any(-1) + (x > 0).sum() * x[2],
    "slices": lambda x, y: (x[:2] * y[1:]).sum() + (x - y)[..., -1] * (x * y)[[2, 0]][1],
    "joins": lambda x, y: torch.cat([x, y[::2], BOX]).roll(2).flip(0).view(2, 4).prod(0).sum(),
    "parts": lambda x, y: (
        (x * y).unbind(-1)[1] * x.split([1, 2])[1].sum() + y.chunk(3)[2].squeeze()
    ),
    "a stack of scalars": lambda x, y: torch.stack([x[0], (y[1] > 0).long(), BOX[0]]).norm(),
    "one element": lambda x, y: (torch.stack([x[0] * BOX[:1], y[:1]]) * BOX).square().sum(),
    # No element is at the bound, where torch's two modes disagree.
    "elementwise": lambda x, y: x.where(x > y, BOX).clamp(max=y + 1.75).max(y).exp().sum(),
    "new": lambda x, y: (x * x.new_tensor([1, 2, 3]) + y.new_ones(3) + y.new_ones(())).prod(),
    "unpacking": unpacked,
    "transposed": transposed,
    "in place": wrapped_in_place,
}


def row_by_row(function, *tensors):
    return torch.stack([function(*rows) for rows in zip(*tensors, strict=True)])


@on_tiled
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_two_derivatives(name):
    def derivatives(evaluate):
        def total(x, y):
            values = evaluate(FUNCTIONS[name], x, y)
            return values.sum(), values

        slopes = func.grad(total, (0, 1), has_aux=True)
        return func.jvp(slopes, (X, Y), (Y.cos(), X.sin()))

    assert_close(derivatives(each_value), derivatives(row_by_row))


@on_tiled
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(),
        lambda x: x.prod(),
        lambda x: x.amax(),
        lambda x: x.min(0).values,
        lambda x: x.max(0).indices,
        lambda x: x.any(),
        lambda x: x.all(),
        lambda x: x[x[0].long() % 3],
        lambda x: x.sum(dtype=torch.float64),
        lambda x: (x + x[0].long() * 60)[1],
        lambda x: (x - x[0].double() if x.is_floating_point() else x)[1],
    ],
)
def test_dtypes(function, dtype):
    rows = torch.tensor([[200, 101, 3], [0, 7, 7], [0, 0, 0]]).to(dtype)
    expected = row_by_row(function, rows)
    assert recorded_dtype(function, rows) == expected.dtype
    assert_close(each_value(function, rows), expected.double())


P = randn(2, 6, 3)
TABLE, NEIGHBOURS = randn(4, 3, 6), torch.tensor([[n, (n + 2) % 6] for n in range(6)])


@on_tiled
@pytest.mark.parametrize(
    "bias",
    [
        lambda b, h, i, j: (P[b, i] - P[b][j]).norm(),
        lambda b, h, i, j: (P[b, i, :2] * P[b, j][1:]).sum(),
        lambda b, h, i, j: (TABLE[h, :, i] - TABLE[..., j][h]).abs().sum(),
        lambda b, h, i, j: P[b, i, [2, 0]] @ P[0, j, 1:],
        lambda b, h, i, j: (P[b, i, None] * P[..., j, :, None][1])[2, 0],
        lambda b, h, i, j: P[b][:, 1][j] + (P[b] * 2)[i, 1:].sum() + (P[b] + 1)[i, j % 3],
        lambda b, h, i, j: TABLE[h, 0, NEIGHBOURS[i]] @ P[b, j, :2],
        lambda b, h, i, j: (NEIGHBOURS[i] == j).any(),
        lambda b, h, i, j: (P[b, NEIGHBOURS[i]] - P[b, j]).norm(dim=-1).amin(),
        lambda b, h, i, j: P[b, NEIGHBOURS[i, 1:]][0] @ P[b, j],
    ],
)
def test_indexing(bias):
    q, k, v = qkv()
    places = torch.cartesian_prod(*map(torch.arange, (2, 4, 6, 6)))
    dense = torch.stack([bias(*place) for place in places]).double().view(2, 4, 6, 6)
    expected = fa.reference.flash_attn_func(q, k, v, attn_mask=dense)
    for module in (fa, fa.reference):
        assert_close(
            module.flash_attn_func(q, k, v, score_mod=lambda s, *x: s + bias(*x)), expected
        )


OFFSET, BUCKETS = torch.tensor([-1]), torch.tensor([2, 0, 1, 3, 3, 0], dtype=torch.uint8)


def doubled_element(h, i, j, offset):
    element = TABLE.clone()[h, j % 3][1]
    element *= 2
    return element


@on_tiled
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "bias",
    [
        lambda h, i, j, offset: TABLE[h + offset][i % 3][j],
        lambda h, i, j, offset: TABLE[h, i % 3 + offset, ..., :][j + offset],
        lambda h, i, j, offset: TABLE[h][offset][j],
        lambda h, i, j, offset: F.embedding((i + j + offset) % 6, P[0])[0],
        lambda h, i, j, offset: TABLE[BUCKETS[j + offset].long(), 0][i],
        lambda h, i, j, offset: (P[0, i] - P[0, j]).norm() * P[1, j + offset].sum(),
        doubled_element,
    ],
)
def test_a_captured_tensor_of_one_element_is_a_number(bias, is_compiled):
    def attend(*tensors):
        return fa.flash_attn_func(
            *tensors, score_mod=lambda s, b, h, i, j: s + bias(h, i, j, OFFSET)
        )

    tensors, places = qkv(), torch.cartesian_prod(*map(torch.arange, (4, 6, 6)))
    dense = torch.stack([bias(*place, OFFSET[0]) for place in places]).view(4, 6, 6)
    torch.compiler.reset()
    attend = torch.compile(attend, backend="eager", fullgraph=True) if is_compiled else attend
    assert_close(attend(*tensors), fa.reference.flash_attn_func(*tensors, attn_mask=dense))


@on_tiled
def test_an_index_of_one_byte_is_no_mask():
    found = each_value(lambda i: X[BUCKETS[i + OFFSET], 0], torch.arange(6))
    assert_close(found, X[BUCKETS.roll(1).long(), 0])


@on_tiled
def test_a_mask_may_use_vectors_beside_a_score_of_numbers():
    def attend(module, offset):
        return module.flash_attn_func(
            *tensors,
            score_mod=lambda s, b, h, i, j: s + TABLE[h + offset][0][j],
            mask_mod=lambda b, h, i, j: (NEIGHBOURS[i] == j).any(),
        )

    tensors = qkv()
    assert_close(attend(fa, OFFSET), attend(fa.reference, OFFSET[0]))


def test_a_thread_that_outlives_the_main_one_can_record():
    script = """
import threading, torch
from flash_attn_func._mods.callables import record

def serve():
    threading.main_thread().join()
    record(lambda score, b, h, i, j: score * torch.ones(1), None, torch.zeros(1))
    print("recorded")

threading.Thread(target=serve).start()
"""
    assert run_python("-c", script).strip() == "recorded"


def molecule(module, q, k, v, p, box):
    def offset(b, i, j):
        d = p[b, i] - p[b, j]
        return d - box * (d / box).round()

    def score_mod(score, b, h, i, j):
        x, y, _ = offset(b, i, j)
        return score - (h + 1) * offset(b, i, j).norm() + x * y + p[b, i, :2].mean()

    def mask_mod(b, h, i, j):
        return (offset(b, i, j).abs() < 1.2).all()

    return (module.flash_attn_func(q, k, v, score_mod=score_mod, mask_mod=mask_mod),)


def atoms(count=6):
    return (*qkv(count), randn(2, count, 3), BOX + 1)


@pytest.mark.parametrize("backend", ["tiled", "native_cpu"])
def test_training_on_forces_agrees_with_differences(backend):
    """Every atom is at distance 0 from itself."""
    q, k, v, p, box = atoms()

    def energy(p, box):
        with fa.use_backend(backend):
            return molecule(fa, q, k, v, p, box)[0].sin().sum()

    assert_close(energy(p, box), molecule(fa.reference, q, k, v, p, box)[0].sin().sum())
    leaves = p.requires_grad_(), box.requires_grad_()
    assert torch.autograd.gradcheck(energy, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(energy, leaves, check_fwd_over_rev=True, fast_mode=True)


@on_tiled
@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
def test_a_norm_has_torchs_slope_where_two_points_coincide(order):
    def slope(evaluate):
        return func.grad(lambda x: evaluate(lambda x, y: (x - y).norm(order), x, X).sum())

    assert_close(slope(each_value)(X.clone()), slope(row_by_row)(X.clone()))
    assert func.jacrev(slope(each_value))(X.clone()).isfinite().all()


@on_tiled
@pytest.mark.parametrize("order", [0.5, 1, 1.5, 3])
def test_a_norm_has_torchs_slope_where_one_coordinate_is_0(order):
    def slope(evaluate):
        return func.grad(lambda x: evaluate(lambda x, y: (x - y).norm(order), x, Y).sum())

    assert_close(slope(each_value)(X), slope(row_by_row)(X))


@on_tiled
def test_the_same_as_torchs_flex_attention():
    q, p = randn(2, 4, 6, 4), randn(6, 3)

    def score_mod(score, b, h, i, j):
        return score - (p[i] - p[j]).square().sum(-1)

    def mask_mod(b, h, i, j):
        return (NEIGHBOURS[i] == j).any()

    block_mask = create_block_mask(mask_mod, 1, 1, 6, 6, "cpu")
    arguments = q, q, q, score_mod, block_mask
    assert_close(fa.flex_attention(*arguments), flex_attention(*arguments))


@on_tiled
def test_the_points_can_be_mapped():
    *tensors, p, box = atoms()

    def forces(module):
        return func.grad(lambda p: molecule(module, *tensors, p, box)[0].square().sum())

    clouds = torch.stack([p, p.sin()])
    assert_close(func.vmap(forces(fa))(clouds), row_by_row(forces(fa.reference), clouds))


@on_tiled
def test_one_compiled_graph_serves_any_number_of_points():
    torch.compiler.reset()
    compiled = torch.compile(molecule, backend="aot_eager", fullgraph=True, dynamic=True)
    for count in (7, 9):
        tensors = atoms(count)
        with torch._dynamo.config.patch(error_on_recompile=count != 7):
            found = gradients(lambda *x: compiled(fa, *x), tensors)
        assert_close(found, gradients(lambda *x: molecule(fa.reference, *x), tensors))


@on_tiled
@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled(name):
    torch.compiler.reset()
    compiled = torch.compile(each_value, backend="eager", fullgraph=True)
    assert_close(compiled(FUNCTIONS[name], X, Y), row_by_row(FUNCTIONS[name], X, Y))


@on_tiled
def test_a_compiled_call_follows_a_length_that_changes():
    torch.compiler.reset()
    compiled = torch.compile(each_value, backend="eager", fullgraph=True)
    for length in (2, 3, 5):
        rows = randn(4, length)
        assert_close(compiled(lambda x: x.sum() + [*x][-1], rows), rows.sum(1) + rows[:, -1])


@on_tiled
def test_a_compiled_checkpoint_unpacks():
    def attend(x):
        return checkpoint(lambda x: each_value(lambda row: [*row][1], x), x, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="eager", fullgraph=torch.__version__ >= "2.13")
    assert_close(compiled(X), X[:, 1])


def test_an_unpacked_element_does_not_escape_a_compiled_recording():
    torch.compiler.reset()
    with pytest.raises(Exception, match="data"):
        torch.compile(each_value, backend="eager")(lambda x: [*x][1].data, X)


class Molecule(torch.nn.Module):
    def forward(self, *tensors):
        return molecule(fa, *tensors)


@on_tiled
@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program(strict):
    file, shapes = io.BytesIO(), (*[{1: torch.export.Dim("count", min=3)}] * 4, None)
    program = torch.export.export(Molecule(), atoms(), dynamic_shapes=(shapes,), strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    loaded, tensors = torch.export.load(file).module(), atoms(8)
    assert_close(curvatures(loaded, tensors), curvatures(Molecule(), tensors))


def through_a_view(x):
    first, *_ = x = x * 2
    first += 1
    return x.sum()


def under_a_view(x):
    first = x[0]
    x += 1
    return first


def through_an_element(x):
    x[0].add_(1)
    return x.sum()


@on_tiled
@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x * 2, ValueError, r"shape \(3,\) as a number; index or reduce"),
        (lambda x: (x[0] * torch.ones(2000)).sum(), ValueError, r"shape \(2000,\) as a vector"),
        (lambda x: x[:0].sum(), ValueError, r"shape \(0,\) as a vector"),
        (lambda x: (x + BOX[:2]).sum(), RuntimeError, "must match"),
        (lambda x: x.sum(1), IndexError, "out of range"),
        (lambda x: (x * 2)[3], IndexError, "out of bounds"),
        (lambda x: x.sort()[0][0], ValueError, "the operation sort"),
        (lambda x: x[x > 0].sum(), ValueError, "an index of torch.bool"),
        (lambda x: (x * 2)[x > 0].sum(), ValueError, "a vector of indices"),
        (lambda x: x[torch.tensor([1, 0, 1]).byte()].sum(), ValueError, "takes for a mask"),
        (lambda x: CELL[True, x[0].long(), :2].sum(), ValueError, "an index of type bool"),
        (lambda x: x[[True, False, True]].sum(), ValueError, "not all ints"),
        (lambda x: TABLE[[0, 1], :, x[0].long()].sum(), ValueError, "a list of indices beside"),
        (lambda x: x[: x[0].long()].sum(), ValueError, "a slice's bound"),
        (lambda x: BOX[: x[0].long()].sum(), ValueError, "a slice's bound"),
        (lambda x: x.view(torch.int64).sum(), ValueError, "torch.int64 to rearrange"),
        (lambda x: x.long().mean(), ValueError, "mean on torch.int64"),
        (lambda x: x.norm(0), ValueError, "a norm of order 0"),
        (lambda x: torch.linalg.norm(x * CELL, 2), ValueError, "a matrix norm of order 2"),
        (lambda x: x @ BOX[:1], ValueError, r"shapes \(3,\) and \(1,\)"),
        (lambda x: (x[0] + 1).add_(x).sum(), ValueError, r"in place on shape \(\)"),
        (through_a_view, ValueError, "in place on .* a view has shared"),
        (through_an_element, ValueError, "both vectors and add in place on a row's element"),
        (lambda x: CELL[x[0].long() + OFFSET][0].sum(), ValueError, r"\(1,\); squeeze"),
        (under_a_view, ValueError, "in place on .* a view has shared"),
        (lambda x: torch.zeros(3).add_(x).sum(), ValueError, "on a captured vector"),
    ],
)
def test_what_cannot_be_unrolled_is_named(function, error, message):
    with Calls() as calls, pytest.raises(error, match=message):
        each_value(function, X)
    assert not calls.counts


@on_tiled
def test_an_index_out_of_a_computed_vector_fails_only_where_it_is_seen():
    def score_mod(score, b, h, i, j):
        return score + (P[b, i] * 2)[j]

    tensors = qkv()
    with pytest.raises(IndexError, match="out of range"):
        fa.flash_attn_func(*tensors, score_mod=score_mod)
    out = fa.flash_attn_func(*tensors, score_mod=score_mod, mask_mod=lambda b, h, i, j: j < 3)
    q, k, v = tensors
    assert_close(out, fa.reference.flash_attn_func(q, k[:, :3], v[:, :3], score_mod=score_mod))
