"""One row of the benchmark: our work beside its peers'."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch


@dataclass
class Contest:
    ours: Callable
    peers: dict[str, Callable]
    # Pairs of (ours, a peer's) whose results must agree; by default, ours with each peer.
    checks: list[tuple[Callable, Callable]] | None = None
    rivals: int = 1  # the target is against the fastest of so many first peers
    has_several_pools: bool = False  # of threads, which spin for a while after their work


@dataclass
class Row:
    name: str
    target: float | None  # the most that our time may be, as a multiple of the rival's
    build: Callable[[str, torch.dtype], Contest]
    target_dtype: torch.dtype = torch.float32  # on a CPU; in other dtypes the row has no target


def with_peers_in_float32(row):
    """For a processor without bfloat16 products. There torch's own take many times as long as in
    float32, so float32 is a peer's best."""

    def build(device, dtype):
        narrow, wide = row.build(device, dtype), row.build(device, torch.float32)
        peers = {f"{name}, in float32": peer for name, peer in wide.peers.items()}
        pairs = zip(narrow.checks or [], wide.checks or [], strict=True)
        checks = [(ours, peer) for (ours, _), (_, peer) in pairs]
        return replace(wide, ours=narrow.ours, peers=peers, checks=checks)

    return replace(row, build=build)
