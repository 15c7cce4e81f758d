"""What a program does at a hidden pair never matters, and elsewhere a bad index is an error.

Each check takes a back end, so that all three that run programs can share it.
"""

import pytest
import torch

import flash_attn_func as fa

from .compare import assert_accurate, curvatures, gradients, outputs, tangents

LENGTH = 70


def _causal(b, h, i, j):
    return i >= j


def _wild(table):
    """NaN, out of range and divided by zero wherever j > i."""
    return lambda s, b, h, i, j: (
        s * (i - j + 1).to(s.dtype).rsqrt() + table[(i - j) * (1 + 9 * (j > i)) // (i >= j).long()]
    )


def _tame(table):
    return lambda s, b, h, i, j: s * ((i - j).abs() + 1).to(s.dtype).rsqrt() + table[(i - j).abs()]


def _by_score(table):
    wild = _wild(table)
    return {"score_mod": lambda s, b, h, i, j: torch.where(i >= j, wild(s, b, h, i, j), -torch.inf)}


WAYS_TO_HIDE = {
    "causal": lambda table: {"score_mod": _wild(table), "causal": True},
    "mask_mod": lambda table: {"score_mod": _wild(table), "mask_mod": _causal},
    "attn_mask": lambda table: {
        "score_mod": _wild(table),
        "attn_mask": torch.full((LENGTH, LENGTH), -torch.inf, device=table.device).triu(1),
    },
    "score": _by_score,
    "an added -inf": lambda table: {
        "score_mod": lambda s, b, h, i, j: (
            s * ((i - j).abs() + 1).to(s.dtype).rsqrt()
            + table[(i - j) * (1 + 99 * (j > i))]
            + torch.where(i >= j, 0.0, -torch.inf)
        )
    },
}


def _tensors(dtype, device):
    q, k, v = torch.randn(3, 1, LENGTH, 2, 16, dtype=dtype, device=device)
    return q, k, v, torch.randn(LENGTH, dtype=dtype, device=device)


def assert_hidden_pairs_do_not_matter(backend, way, dtype=torch.float32, device="cpu"):
    def ours(q, k, v, table):
        return fa.flash_attn_func(q, k, v, return_lse=True, **WAYS_TO_HIDE[way](table))

    def reference(q, k, v, table):
        options = {"score_mod": _tame(table), "causal": True, "return_lse": True}
        return fa.reference.flash_attn_func(q, k, v, **options)

    tensors = _tensors(dtype, device)
    for derivative in (outputs, gradients, tangents, curvatures):
        with fa.use_backend(backend):
            found = derivative(ours, tensors)
        expected = derivative(reference, tuple(x.double() for x in tensors))
        for actual, exact in zip(found, expected, strict=True):
            assert_accurate(actual, exact)


def assert_rows_without_a_key_give_zeros(backend, dtype=torch.float32, device="cpu"):
    """By a score of -inf or by mask_mod, with NaN in the keys that the latter hides from all."""
    q, k, v, _ = _tensors(dtype, device)
    clean = q, k.clone(), v.clone()
    k[:, 5], v[:, 5] = torch.nan, torch.nan
    mods = {
        "score_mod": lambda s, b, h, i, j: torch.where(i % 3 == 0, -torch.inf, s),
        "mask_mod": lambda b, h, i, j: (j != 5) & (i % 4 != 1),
    }
    for derivative in (outputs, gradients, tangents, curvatures):
        with fa.use_backend(backend):
            found = derivative(
                lambda *x: fa.flash_attn_func(*x, return_lse=True, **mods), (q, k, v)
            )
        expected = derivative(
            lambda *x: fa.reference.flash_attn_func(*x, return_lse=True, **mods),
            tuple(x.double() for x in clean),
        )
        for actual, exact in zip(found, expected, strict=True):
            assert_accurate(actual, exact)


BAD_AT_ONE_PAIR = {
    "past the end": lambda t: {"score_mod": lambda s, b, h, i, j: s + t[i - j + 1]},
    "before the start": lambda t: {"score_mod": lambda s, b, h, i, j: s + t[j - i - 2]},
    "in a mask that it makes false": lambda t: {"mask_mod": lambda b, h, i, j: t[i - j + 1] > 99},
    "an empty tensor": lambda t: {"score_mod": lambda s, b, h, i, j: s + t[:0][i]},
    "a divisor of 0": lambda t: {"mask_mod": lambda b, h, i, j: i // (i - j - LENGTH + 1) < 0},
}


def assert_bad_index_is_an_error(backend, name, dtype=torch.float32):
    q, k, v, table = _tensors(dtype, "cpu")
    with fa.use_backend(backend), pytest.raises(IndexError, match="out of range, or divides"):
        fa.flash_attn_func(q, k, v, causal=True, **BAD_AT_ONE_PAIR[name](table))


def assert_a_long_sum_is_accurate(backend, length=2048, device="cpu"):
    """Each row of weights adds up to 1, and nearly all pairs share one element of the table."""
    q, table = torch.zeros(1, length, 1, 16, device=device), torch.zeros(3, device=device)

    def total(table):
        def score_mod(s, b, h, i, j):
            return s + table[(i - j).clamp(0, 2)]

        return fa.flash_attn_func(q, q, q, causal=True, score_mod=score_mod, return_lse=True)[
            1
        ].sum()

    with fa.use_backend(backend):
        assert_accurate(
            torch.func.grad(total)(table).sum(), torch.tensor(float(length)).double().to(device)
        )
