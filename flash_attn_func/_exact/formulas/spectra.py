"""Eigenvalues and eigenvectors, by Newton's method from torch's own, which are held constant.

The steps change no value. Each doubles the number of orders in which the derivatives are right.
"""

from __future__ import annotations

import torch
from torch import Tensor

_STEPS = 4  # right up to order 15


def _refined(values: Tensor, vectors: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """`change` is zero, and has the matrix's derivatives in the basis of the eigenvectors."""
    identity = torch.eye(values.shape[-1], dtype=values.dtype, device=values.device)
    matrix, moved = torch.diag_embed(values) + change, vectors
    for _ in range(_STEPS):
        values = matrix.diagonal(dim1=-2, dim2=-1)
        gaps = values.unsqueeze(-2) - values.unsqueeze(-1) + identity
        # Equal eigenvalues have no higher derivatives, and get huge ones, as in torch.
        gaps = torch.where(gaps == 0, torch.finfo(gaps.dtype).tiny ** 0.5, gaps)
        basis = identity + matrix * (1 - identity) / gaps
        matrix, moved = torch.linalg.inv(basis) @ matrix @ basis, moved @ basis
    # Of unit length, and with the phase that keeps each nearest to torch's.
    moved = moved / (vectors.conj() * moved).sum(-2, keepdim=True)
    lengths = (moved.conj() * moved).real.sum(-2, keepdim=True).sqrt()
    return matrix.diagonal(dim1=-2, dim2=-1), moved / lengths


def eig(input: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eig(input.detach())
    change = (input - input.detach()).to(vectors.dtype)
    return _refined(values, vectors, torch.linalg.inv(vectors) @ change @ vectors)


def eigvals(input: Tensor) -> Tensor:
    return eig(input)[0]


def eigh(input: Tensor, UPLO: str = "L") -> tuple[Tensor, Tensor]:
    """As in torch's gradient, only the Hermitian part of a change counts."""
    values, vectors = torch.linalg.eigh(input.detach(), UPLO)
    change = vectors.mH @ (input - input.detach()) @ vectors
    values, vectors = _refined(values.to(vectors.dtype), vectors, (change + change.mH) / 2)
    return values.real, vectors


def eigvalsh(input: Tensor, UPLO: str = "L") -> Tensor:
    return eigh(input, UPLO)[0]
