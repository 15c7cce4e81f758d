"""One row of the benchmark: our work beside its peers'."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass
class Contest:
    ours: Callable
    peers: dict[str, Callable]
    # Pairs of (ours, a peer's) whose results must agree; by default, ours with each peer.
    checks: list[tuple[Callable, Callable]] | None = None
    rivals: int = 1  # the target is against the fastest of so many first peers


@dataclass
class Row:
    name: str
    target: float | None  # the most that our time may be, as a multiple of the rival's
    build: Callable[[str, torch.dtype], Contest]
