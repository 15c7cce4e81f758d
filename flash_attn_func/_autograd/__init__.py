"""Derivative and vmap rules, written once for every function, order and back end."""

from .entry import differentiable_forward

__all__ = ["differentiable_forward"]
