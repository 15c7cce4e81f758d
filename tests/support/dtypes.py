"""Score functions over every dtype, at sizes where float32 fails, against torch running them."""

import math
import operator
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
DTYPES = [getattr(torch, name) for name in _NAMES.split()]
_INTEGERS = [0, 1, -1, 2, 3, -7, 64, 100, 127, 257, 2049, -70000, 2**24 + 1, 2**31 + 5, 2**53 + 1]
_FLOATS = [0.1, -0.3, 0.05, 2.5, 1 + 2**-30, 1e-6, 1e-42, 1e-50, 65519.0, 1.7e9 + 5, 1.7e9, 1e39]
_SPECIAL = [math.inf, -math.inf, math.nan]
_LENGTH = 48


def _odd(x):
    """No integer divisor may be 0."""
    return x if x.is_floating_point() else x | 1


def _divided(divide):
    """A huge quotient's remainder differs between torch's own scalar and vector code. Triton
    leaves a remainder in float64 to the tiled engine."""

    def modest(x):
        return (x.float() if x.dtype is torch.float64 else x).clamp(max=100)

    return lambda a, b: divide(modest(a).clamp(min=-100), _odd(modest(b).clamp(min=1)))


def _cast(x, dtype):
    """A float that an integer type cannot hold has no defined cast."""
    if x.is_floating_point() and not dtype.is_floating_point and dtype is not torch.bool:
        x = torch.where((x >= 0) & (x <= 127), x, 3)
    return x.to(dtype)


# Each is exact or correctly rounded, so it has one right result.
_OF_TWO = [
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    *(operator.lt, operator.le, operator.eq, operator.and_, operator.xor),
    *(torch.minimum, torch.maximum, torch.logical_or),
    *(_divided(operator.floordiv), _divided(operator.mod)),
    lambda a, b: a.clamp(min=b),
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: _cast(a, torch.int64) ** _cast(b, torch.int64).clamp(-2, 200),
    lambda a, b: a >> (b & 3),
]
_WITH_A_NUMBER = [
    *(operator.add, operator.sub, operator.mul, operator.gt, operator.ge, operator.ne),
    lambda x, number: number - x,
    lambda x, number: number / x,
    lambda x, number: x.clamp(max=number),
    lambda x, number: torch.where(x > 0, x, number),
]
_OF_ONE = [operator.neg, torch.abs, torch.floor, torch.round, torch.sign, torch.isnan]


def _table(dtype, draw):
    pool = _INTEGERS + _FLOATS + _SPECIAL if dtype.is_floating_point else _INTEGERS
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return torch.tensor(draw.choices(pool, k=_LENGTH), dtype=wide).to(dtype)


def _step(draw, count):
    """A function of the values so far."""
    a, b = draw.randrange(count), draw.randrange(count)
    of_two, of_one, dtype = draw.choice(_OF_TWO), draw.choice(_OF_ONE), draw.choice(DTYPES)
    with_number, number = draw.choice(_WITH_A_NUMBER), draw.choice(_INTEGERS[:9] + _FLOATS)
    return draw.choice(
        [
            lambda values: of_two(values[a], values[b]),
            lambda values: of_two(values[b], values[a]),
            lambda values: with_number(values[a], number),
            lambda values: of_one(values[a]),
            lambda values: _cast(values[a], dtype),
        ]
    )


@dataclass(repr=False)
class TypedSteps:
    tables: list  # one of each dtype
    steps: list
    expected: list  # what torch computes for each step, on the whole tables


@st.composite
def typed_steps(draw, count=24):
    random = draw(st.randoms(use_true_random=True))
    tables = [_table(dtype, random) for dtype in DTYPES]
    values, steps = list(tables), []
    while len(steps) < count:
        step = _step(random, len(values))
        try:
            values.append(step(values))
        except (RuntimeError, NotImplementedError):  # torch has no such operation on these dtypes
            continue
        steps.append(step)
    return TypedSteps(tables, steps, values[len(tables) :])


def assert_torchs_values(drawn, backend, dtype=torch.float32, device="cpu"):
    """With one key the lse is the score, which here has a bit for each step that is off."""
    tables = [table.to(device) for table in drawn.tables]
    expected = [result.to(device) for result in drawn.expected]

    def score_mod(score, b, h, i, j):
        values, wrong = [table[i] for table in tables], 0
        for bit, (step, right) in enumerate(zip(drawn.steps, expected, strict=True)):
            values.append(found := step(values))
            assert found.dtype == right.dtype, f"step {bit}"
            is_same = (found == right[i]) | (found.isnan() & right[i].isnan())
            wrong = wrong + torch.where(is_same, 0, 2**bit)
        return wrong

    q = torch.zeros(1, _LENGTH, 1, 16, dtype=dtype, device=device)
    with fa.use_backend(backend):
        _, lse = fa.flash_attn_func(q, q[:, :1], q[:, :1], score_mod=score_mod, return_lse=True)
    assert not lse.any(), [bin(round(bits)) for bits in lse.flatten().tolist()]


_TIMES = 1.7e9 + 5 * torch.arange(100, dtype=torch.float64)
_GATES = torch.tensor([0.1, 0.1, 0.1, 0.3, 0.3, 0.05] + [0.0] * 94, dtype=torch.bfloat16)
_THRESHOLD = _GATES[0].double() - 1e-12
_HALVES = torch.arange(2000, 2100).half()
MASKS = {
    "float64 timestamps": lambda t, i, j: t(_TIMES)[j] <= t(_TIMES)[i],
    "a float64 number": lambda t, i, j: t(_TIMES)[j] - 1.7e9 - 0.5 < 5 * i.double(),
    "a bfloat16 threshold": lambda t, i, j: t(_GATES)[j] > 0.1,
    "a tensor for a threshold": lambda t, i, j: t(_GATES).float()[j] > t(_THRESHOLD),
    "the same by keyword": lambda t, i, j: torch.gt(t(_GATES)[j], other=t(_THRESHOLD)),
    "a number over a tensor": lambda t, i, j: 41 / (j + 1) >= 1,
    "float16 sums": lambda t, i, j: t(_HALVES)[j] + 1 == t(_HALVES)[i],
    "positions in bfloat16": lambda t, i, j: (j + 300).bfloat16() == (i + 300).bfloat16(),
    "powers past 64 bits": lambda t, i, j: (5 & 2**j) != 0,
    "an odd base": lambda t, i, j: 3**j % 7 < 3,
    "a bound below uint8": lambda t, i, j: j.byte().clamp(min=-200) <= i,
    "a bound of NaN": lambda t, i, j: (j - i).float().clamp(math.nan, 9).isnan() & (j < i),
}


def assert_torchs_mask(name, backend, device="cpu"):
    """The values are one-hot, so the output shows which keys each row sees."""
    positions = torch.arange(100)
    expected = MASKS[name](lambda x: x, positions[:, None], positions).expand(100, 100)
    q, v = torch.zeros(1, 100, 1, 16, device=device), torch.eye(100, device=device)[None, :, None]

    def mask_mod(b, h, i, j):
        return MASKS[name](lambda x: x.to(device), i, j)

    with fa.use_backend(backend):
        out = fa.flash_attn_func(q, q, v, mask_mod=mask_mod)
    assert torch.equal(out[0, :, 0].cpu() > 0, expected)


def assert_derivatives_in_captures_of_each_dtype(backend, device="cpu"):
    """Timestamps, whose differences float32 would lose, meet the score and tables of half types."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 20, 2, 16, generator=generator).to(device)
    times = 1.7e9 + torch.rand(20, generator=generator, dtype=torch.float64).cumsum(0).to(device)
    brain, half = torch.randn(2, 2, 20, generator=generator).to(device)
    point = q, times, brain.bfloat16(), half.half()

    def curvature(module):
        def loss(q, times, brain, half):
            def score_mod(score, b, h, i, j):
                decay = (times[i] - times[j]).abs().log1p()
                return ((score + times[j]) - times[i]).tanh() * brain[h, j] - decay + half[h, i - j]

            return module.flash_attn_func(q, k, v, score_mod=score_mod).square().sum()

        direction = tuple(x.cos() for x in point)
        return func.jvp(func.grad(loss, (0, 1, 2, 3)), point, direction)

    with fa.use_backend(backend):
        found = curvature(fa)
    for ours, plain in zip(sum(found, ()), sum(curvature(fa.reference), ()), strict=True):
        # The reference sums a half table's gradient in that type.
        error = 1e-4 if ours.itemsize > 2 else 4 * torch.finfo(ours.dtype).eps
        assert_close(ours, plain, rtol=0, atol=error * float(plain.abs().max()))


def assert_a_gradient_beyond_float32(backend, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 12, 2, 16, generator=generator).to(device)
    logs = torch.randn(12, generator=generator, dtype=torch.float64).to(device)

    def curvature(module):
        def loss(logs):
            tiny, huge = (logs - 100).exp(), logs * 1e50

            def score_mod(score, b, h, i, j):
                return (score + (tiny[j] / tiny[i]).log()).float().sin() + huge[j] / 1e50

            return module.flash_attn_func(q, k, v, score_mod=score_mod).square().sum()

        return func.jvp(func.grad(loss), (logs,), (logs.cos(),))

    with fa.use_backend(backend):
        assert_close(curvature(fa), curvature(fa.reference), rtol=1e-4, atol=1e-4)
