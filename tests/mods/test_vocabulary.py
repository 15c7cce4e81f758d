"""Every function that a score_mod may call has torch's value, dtype and derivatives."""

import math
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._mods.callables import formulas, record, vocabulary

pytestmark = pytest.mark.usefixtures("_on_tiled")


def each_value(function, *tensors):
    """function(x[i], y[i], ...) for each i: with one key whose score is that, it is the lse."""
    q = torch.zeros(1, len(tensors[0]), 1, 1, dtype=torch.float64)

    def score_mod(score, b, h, i, j):
        return function(*(x[i] for x in tensors))

    return fa.flash_attn_func(q, q[:, :1], q[:, :1], score_mod=score_mod, return_lse=True)[1][0, 0]


def recorded_dtype(function, *tensors):
    def score_mod(score, b, h, i, j):
        return function(*(x[i] for x in tensors))

    return record(score_mod, None, torch.zeros(1)).results[0][2]


def in_place(x, y):
    alias = z = x.clone()
    z += y
    z *= 0.5
    z.sub_(y, alpha=3).tanh_()
    return alias


X = torch.tensor([-2.5, -1.0, -0.3, 0.0, 0.0, 0.4, 1.0, 1.5, 3.25], dtype=torch.float64)
Y = torch.tensor([0.7, -1.0, -2.0, 1.25, -0.5, 0.4, 3.0, -0.75, 2.0], dtype=torch.float64)
UNARY = "neg abs sign square floor ceil trunc round frac relu exp exp2 expm1 sin cos tan atan sinh "
UNARY += "cosh tanh asinh erf sigmoid clone detach positive zeros_like ones_like"
BINARY = "add sub rsub mul div remainder fmod minimum maximum min max atan2 logaddexp hypot"
ON_FLOATS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) * y for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{
        name: lambda x, y, name=name: getattr(x.abs() + 1.5, name)() * y
        for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "acosh")
    },
    **{
        name: lambda x, y, name=name: getattr(x / 4, name)() * y
        for name in ("asin", "acos", "atanh", "arcsin")
    },
    **{
        name: lambda x, y, name=name: getattr(F, name)(x * y)
        for name in ("gelu", "silu", "softplus", "logsigmoid", "leaky_relu", "hardtanh", "relu")
    },
    "elu": lambda x, y: F.elu(x + 0.1, alpha=2.0) * y,
    "gelu by tanh": lambda x, y: F.gelu(x, approximate="tanh") * y,
    "softplus with options": lambda x, y: F.softplus(x, beta=2.0, threshold=5) * y,
    "reflected": lambda x, y: (1 - x) * (2 / y) + 2**x,
    "powers": lambda x, y: x**3 + x**0 + y**-2 + x**2.0 + y.abs() ** (x + 0.1),
    "clamp": lambda x, y: x.clamp(-2, 2) * y.clip(max=0.5) + x.clamp_min(0.1) * y.clamp_max(1),
    "clamp by tensors": lambda x, y: torch.clamp(x, min=y - 0.1, max=y + 1),
    "where": lambda x, y: torch.where(x < y, x * y, 2.0) + y.where(x >= 0, x),
    "masked_fill": lambda x, y: (x * y).masked_fill(y > 1, -3),
    "lerp": lambda x, y: torch.lerp(x, y, x.sigmoid()),
    "alpha": lambda x, y: torch.add(x, y, alpha=2) * torch.sub(y, other=x, alpha=0.5),
    "in place": in_place,
    "constants": lambda x, y: (
        x * x.new_ones(()) + y.new_zeros(()) + x.new_full((), 3.0) * torch.full_like(x, 2)
    ),
    "numpy's numbers": lambda x, y: x * np.float64(0.3) + y * np.int64(2) + x.new_tensor(0.5),
    "new_tensor": lambda x, y: x * y.new_tensor(x),
    "special": lambda x, y: torch.special.expit(x) * torch.special.exp2(y),
    "through an integer": lambda x, y: x * (x * y).long() + x.to(torch.int32).type_as(y),
    "predicates": lambda x, y: (
        y * (y / x).detach().isinf() + x * (x / x).detach().isnan() + x.log().isfinite()
    ),
}


@pytest.mark.parametrize("name", ON_FLOATS)
def test_on_floats(name):
    function = ON_FLOATS[name]

    def derivatives(evaluate):
        def total(x, y):
            return evaluate(x, y).sum()

        def slope(x, y):
            dx, dy = func.grad(total, (0, 1))(x, y)
            return (dx + 0.5 * dy).sum(), (dx, dy)

        return evaluate(X, Y), func.grad(slope, (0, 1), has_aux=True)(X, Y)

    assert_close(derivatives(lambda x, y: each_value(function, x, y)), derivatives(function))
    assert recorded_dtype(function, X, Y) == function(X, Y).dtype


A = torch.tensor([-128, -7, -7, -1, 0, 0, 1, 7, 7, 100, 127])
B = torch.tensor([3, -2, 2, -1, 5, -3, 1, -2, 2, 7, -128])
ON_INTEGERS = {
    "//": lambda a, b: a // b,
    "%": lambda a, b: a % b,
    "reflected": lambda a, b: 50 // b + 9 % b - (3 - a),
    "fmod": torch.fmod,
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "floor": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "floats that round down": lambda a, b: (a * 0.1).double() // (b.double() / 10) + a // 2.5,
    "true division": lambda a, b: a / b,
    "wrapping": lambda a, b: (a * b + a).abs() - (-b),
    "bits": lambda a, b: (a & b) + (a | 5) * (3 ^ b) - ~a,
    "shifts": lambda a, b: (a << (b & 3)) + (a >> (b & 3)) + (1 << (b & 3)) + (64 >> (a & 3)),
    "powers": lambda a, b: a**2 + 2 ** (b % 5) + (a % 3 - 1) ** b.long(),
    "clamp": lambda a, b: a.clamp(-5, 5) + torch.maximum(a, b) + a.clamp(max=b).sign(),
    "clamp by a float": lambda a, b: a.clamp(min=0.5),
    "comparisons": lambda a, b: (a < b) ^ (a <= 0) ^ (a > 1.5) ^ (a >= b) ^ (a == b) ^ (a != 7),
    "logic": lambda a, b: (
        a.logical_and(b > 0) | torch.logical_not(a).logical_xor(b).logical_or(a < -9)
    ),
    "a number that wraps": lambda a, b: a.to(torch.int8) < 200,
    "arithmetic on bools": lambda a, b: ((a > 0) + (b > 0)) * 2 + (a < 0) * (b < 0),
    "where on numbers": lambda a, b: torch.where(a > b, 1, 0) + torch.where(a > 0, 0.5, -1.0),
    "casts": lambda a, b: (a * 3).to(torch.int8) + a.byte().short() + b.bool().int(),
    "rounding": lambda a, b: a.floor() + b.ceil() + a.round() + b.trunc() + a.relu(),
    "float32": lambda a, b: a.float() * 0.1 + b,
}


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
@pytest.mark.parametrize("name", ON_INTEGERS)
def test_on_integers(name, dtype):
    function, a, b = ON_INTEGERS[name], A.to(dtype), B.to(dtype)
    expected = function(a, b)
    assert_close(each_value(function, a, b), expected.double(), rtol=0, atol=0)
    assert recorded_dtype(function, a, b) == expected.dtype


def test_at_its_bound_clamp_has_the_slope_of_its_input():
    """As in torch up to 2.13. Later releases choose another subgradient there."""
    x = torch.tensor([-1.0, 0.0, 1.0, 2.0], dtype=torch.float64)
    slopes = func.grad(lambda x: each_value(lambda x: x.clamp(0, 1), x).sum())(x)
    assert slopes.tolist() == [0, 1, 1, 0]


def test_dtypes_are_promoted_as_in_torch():
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    for a, b in product([getattr(torch, name) for name in names.split()], repeat=2):
        assert vocabulary.common_dtype(a, b) is torch.promote_types(a, b)


def test_every_name_has_a_formula():
    assert set(formulas.FORMULAS) | set(vocabulary.CONVERSIONS) == vocabulary.KNOWN


def test_the_buckets_of_t5_fall_where_torch_puts_them():
    def bucket(distance):
        far = 8 + (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).to(torch.long)
        return torch.where(distance < 8, distance, torch.min(far, torch.full_like(far, 15)))

    distances = torch.arange(200)
    assert_close(each_value(bucket, distances), bucket(distances).double())


@pytest.mark.parametrize(
    ("function", "slopes"),
    [
        (lambda x: x.relu().sqrt(), [0, 0.25]),
        (lambda x: torch.where(x > 0, x.sqrt(), 0.0), [0, 0.25]),
        (lambda x: torch.where(x > 0, x.log(), x), [1, 0.25]),
        (lambda x: x.clamp(min=0) ** 1.5, [0, 3]),
        (lambda x: (x > 0).double() ** (x + 1), [0, 0]),
    ],
)
def test_a_branch_that_is_not_taken_gives_no_nan(function, slopes):
    x = torch.tensor([-1.0, 4.0], dtype=torch.float64)
    expected = torch.tensor(slopes, dtype=torch.float64)
    assert_close(func.grad(lambda x: each_value(function, x).sum())(x), expected)
    assert_close(func.jvp(lambda x: each_value(function, x), (x,), (x / x,))[1], expected)
