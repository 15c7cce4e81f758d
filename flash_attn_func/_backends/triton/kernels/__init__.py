"""The Triton kernels. Importing this package imports triton.

A program owns one tile of queries, or of keys, and loops over the tiles of the other side. Score
tiles are always (own, other), so one body of score and mask logic serves both directions.

Triton 3.2 cannot pass a tuple to a kernel or a helper, nor return None from one. So arguments are
flat, an absent tensor is a None argument, and helpers return zeros for it, which compile away.
"""

from .bias_gradients import sum_sequences
from .dropout import hash_tokens
from .forward import forward
from .pullback import pullback
from .row_deltas import row_deltas
from .survey import plan_tiles, survey
from .suspects import find_suspects
from .tangent import tangent

__all__ = [
    "find_suspects",
    "forward",
    "hash_tokens",
    "plan_tiles",
    "pullback",
    "row_deltas",
    "sum_sequences",
    "survey",
    "tangent",
]
