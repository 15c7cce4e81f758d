"""The Triton kernels. Importing this package imports triton.

A program owns one tile of queries, or of keys, and loops over the tiles of the other side. Score
tiles are always (own, other), so one body of score and mask logic serves both directions.

An absent tensor is None, and helpers return zeros for it, which compile away. The groups of
../arguments.py hold constants, so they may be passed on but never assigned or returned. The groups
that device functions return hold only tensors.
"""

from .bias_gradients import sum_sequences
from .dropout import hash_tokens
from .forward import forward
from .fused_tangent import fused_tangent
from .pullback import pullback
from .row_deltas import row_deltas
from .survey import plan_tiles, survey
from .suspects import find_suspects
from .tangent import tangent

__all__ = [
    "find_suspects",
    "forward",
    "fused_tangent",
    "hash_tokens",
    "plan_tiles",
    "pullback",
    "row_deltas",
    "sum_sequences",
    "survey",
    "tangent",
]
