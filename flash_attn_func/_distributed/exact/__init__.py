"""Every derivative of torch's collectives, and of its conversions to and from DTensor."""

from .compiled import COLLECTIVE_LEAF, path_of_collective
from .linear import is_beyond_autograd
from .routing import ACROSS_RANKS, adapt, call_across_ranks, layer_result, process_groups

__all__ = [
    "ACROSS_RANKS",
    "COLLECTIVE_LEAF",
    "adapt",
    "call_across_ranks",
    "is_beyond_autograd",
    "layer_result",
    "path_of_collective",
    "process_groups",
]
