"""Derivative and vmap rules, written once for every function, order and back end."""

from .entry import differentiable_forward
from .unstacking import unstack

__all__ = ["differentiable_forward", "unstack"]
