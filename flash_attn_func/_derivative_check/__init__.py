"""`check_derivatives`: every composition of forward and reverse mode against differences."""

from .check import check_derivatives

__all__ = ["check_derivatives"]
