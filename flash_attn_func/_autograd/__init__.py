"""Derivative and vmap rules, written once for every function, order and back end."""

from .entry import attention

__all__ = ["attention"]
