"""Every derivative of torch's collectives, and of its conversions to and from DTensor."""

from .routing import ACROSS_RANKS, adapt, call_across_ranks, process_groups, revealed

__all__ = ["ACROSS_RANKS", "adapt", "call_across_ranks", "process_groups", "revealed"]
