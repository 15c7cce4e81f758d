"""Determinants and linear systems, from a pivoted LU factorisation that is itself differentiated.

torch's own keep the factors as constants.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def _pivots(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The sign of the rows' permutation, and the diagonal of U."""
    permutation, _, upper = torch.linalg.lu(matrix)
    return torch.linalg.det(permutation.detach()), upper.diagonal(dim1=-2, dim2=-1)


def det(input: Tensor) -> Tensor:
    parity, pivots = _pivots(input)
    return parity * pivots.prod(-1)


def slogdet(input: Tensor) -> tuple[Tensor, Tensor]:
    parity, pivots = _pivots(input)
    if input.is_complex():
        logarithm = pivots.log().sum(-1)
        return parity * (logarithm - logarithm.real).exp(), logarithm.real
    return parity * pivots.detach().sign().prod(-1), pivots.abs().log().sum(-1)


def logdet(input: Tensor) -> Tensor:
    sign, logarithm = slogdet(input)
    return logarithm + sign.log()


def solve(input: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Tensor:
    if not left:
        return solve(input.mT, B.mT).mT
    is_vector = B.dim() == 1 or B.shape == input.shape[:-1]
    permutation, lower, upper = torch.linalg.lu(input)
    x = permutation.mT @ (B.unsqueeze(-1) if is_vector else B)
    x = torch.linalg.solve_triangular(lower, x, upper=False)
    x = torch.linalg.solve_triangular(upper, x, upper=True)
    return x.squeeze(-1) if is_vector else x


def tensorsolve(input: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    if dims is not None:
        input = input.movedim(tuple(dims), tuple(range(-len(dims), 0)))
    return solve(input.reshape(B.numel(), -1), B.flatten()).reshape(input.shape[B.dim() :])


def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> tuple[Tensor, Tensor]:
    solution = torch.linalg.solve_triangular(
        A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular
    )
    return solution, A.expand(*solution.shape[:-2], -1, -1).clone()


def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
    inverse = torch.linalg.solve_triangular(input.mH if upper else input, identity, upper=False)
    return inverse.mH @ inverse


def householder_product(input: Tensor, other: Tensor) -> Tensor:
    """`other` holds each reflection's tau."""
    identity = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    normals, product = input.tril(-1) + identity, identity.expand_as(input)
    for i in reversed(range(other.shape[-1])):
        normal = normals[..., i : i + 1]
        product = product - other[..., i, None, None] * normal @ (normal.mH @ product)
    return product
