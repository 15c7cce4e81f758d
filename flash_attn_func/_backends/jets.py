"""Arithmetic on jets: polynomials in e_0 .. e_(n-1) with e_i^2 = 0, and tensor coefficients.

Term s multiplies the e_i whose bit is set in s, and None is zero. Term s of f(x) is the mixed
derivative of f in the directions s, so a formula evaluated on jets is its own derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

Jet = list[Tensor | None]
Bilinear = Callable[[Tensor, Tensor], Tensor]


def _total(parts: Iterable[Tensor | None]) -> Tensor | None:
    total = None
    for part in parts:
        if part is not None:
            total = part if total is None else total + part
    return total


def factor_pairs(a: Jet, b: Jet, s: int, containing: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """The non-zero (a[t], b[s - t]) over the subsets t of s that contain some directions."""
    for t in range(s + 1):
        if t & s == t and t & containing == containing:
            left, right = a[t], b[s ^ t]
            if left is not None and right is not None:
                yield left, right


def product_term(a: Jet, b: Jet, s: int, op: Bilinear = torch.mul) -> Tensor | None:
    return _total(op(left, right) for left, right in factor_pairs(a, b, s))


def product(a: Jet, b: Jet, op: Bilinear = torch.mul) -> Jet:
    return [product_term(a, b, s, op) for s in range(len(a))]


def linear(function: Callable[[Tensor], Tensor], a: Jet) -> Jet:
    return [None if term is None else function(term) for term in a]


def add(*jets: Jet) -> Jet:
    return [_total(terms) for terms in zip(*jets, strict=True)]


def subtract(a: Jet, b: Jet) -> Jet:
    return add(a, linear(torch.neg, b))


def chain_term(x: Jet, slope: Jet, s: int) -> Tensor | None:
    """Term s of f(x), by the chain rule in one of its directions. Reads only earlier terms of
    the slope f'(x)."""
    return _total(left * right for left, right in factor_pairs(x, slope, s, containing=s & -s))


def tanh(x: Jet) -> tuple[Jet, Jet]:
    """tanh(x) and 1 - tanh(x)^2."""
    assert x[0] is not None
    value = x[0].tanh()
    y: Jet = [value]
    slope: Jet = [1 - value * value]
    for s in range(1, len(x)):
        y.append(chain_term(x, slope, s))
        slope += linear(torch.neg, [product_term(y, y, s)])
    return y, slope


def exp(x: Jet, value: Tensor) -> Jet:
    """exp(x), given its term 0."""
    y: Jet = [value]
    for s in range(1, len(x)):
        y.append(chain_term(x, y, s))
    return y


def sigmoids(x: Jet) -> tuple[Jet, Jet]:
    """sigmoid(x) and sigmoid(-x). Their product is the slope, even where one rounds to 1."""
    assert x[0] is not None
    rising: Jet = [x[0].sigmoid()]
    falling: Jet = [x[0].neg().sigmoid()]
    slope: Jet = []
    for s in range(1, len(x)):
        slope.append(product_term(rising, falling, s - 1))
        rising.append(chain_term(x, slope, s))
        falling += linear(torch.neg, rising[s:])
    return rising, falling
