"""Tile configurations, chosen by `python -m benchmarks.triton_resources`."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from .target import INTERPRETER

SWEEPS = "forward", "tangent", "backward dq", "backward dk dv", "curvature dq", "curvature dk dv"
ARCHITECTURES = 80, 86, 90, 100
WIDTHS = 64, 128, 256  # a head dim takes the row of the next width up


class Config(NamedTuple):
    own: int  # tokens in the tile that a program owns
    other: int  # tokens in each tile that it visits
    warps: int
    stages: int
    split: bool = False  # dk and dv take a launch each, which halves the accumulators

    def __str__(self) -> str:
        return f"{self.own}x{self.other} w{self.warps} s{self.stages}{' split' * self.split}"


_SMALLEST = Config(16, 16, 4, 1, split=True)
# Small and unequal, so that short sequences span several tiles.
_INTERPRETED = Config(32, 16, 4, 1)

# By (element size, width), one entry for each of SWEEPS.
_Table = dict[tuple[int, int], tuple[tuple[int, ...], ...]]
# fmt: off
_SM86: _Table = {  # 99 KiB of shared memory
    (2, 64): ((128, 32, 4, 3), (128, 32, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3),
              (128, 32, 8, 3), (128, 16, 8, 3)),
    (2, 128): ((128, 64, 8, 3), (128, 16, 8, 3), (128, 32, 8, 3), (128, 16, 8, 3),
               (32, 32, 4, 2), (32, 32, 8, 2)),
    (2, 256): ((128, 16, 8, 2), (64, 16, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2, True),
               (32, 16, 4, 2), (32, 16, 4, 2, True)),
    (4, 64): ((64, 32, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2),
              (32, 16, 4, 2), (32, 16, 4, 2)),
    (4, 128): ((64, 16, 4, 2), (32, 16, 4, 1), (32, 16, 4, 2), (32, 16, 4, 2),
               (16, 16, 4, 1), (16, 16, 4, 1)),
    (4, 256): ((16, 16, 4, 2), (16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
}
_SM80: _Table = _SM86 | {  # 163 KiB
    (2, 128): (*_SM86[2, 128][:4], (128, 16, 8, 3), (128, 16, 8, 2, True)),
    (2, 256): ((128, 32, 8, 2), *_SM86[2, 256][1:]),
    (4, 256): (_SM86[4, 256][0], (16, 16, 4, 2), *_SM86[4, 256][2:]),
}
_SM90: _Table = _SM80 | {  # 227 KiB; wgmma needs 64 own tokens for every 4 warps
    (2, 64): ((128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3), (64, 32, 4, 3),
              (128, 64, 8, 3), (128, 32, 8, 2)),
    (2, 128): ((128, 64, 8, 3), (128, 64, 8, 2), (128, 64, 8, 3), (128, 32, 8, 3, True),
               (128, 32, 8, 3), (128, 16, 8, 3, True)),
    (2, 256): ((128, 64, 8, 2), (128, 16, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2, True),
               (64, 16, 4, 2), (64, 16, 4, 2, True)),
    (4, 64): (*_SM80[4, 64][:4], (64, 16, 4, 2), (64, 16, 4, 2, True)),
    (4, 128): ((64, 16, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2, True),
               (16, 16, 4, 2), (16, 16, 4, 2)),
}
_SM100: _Table = _SM80 | {  # 227 KiB, and 512 columns of tensor memory
    (2, 64): ((128, 64, 8, 3), (128, 64, 8, 2), (128, 64, 8, 3), (128, 32, 8, 3),
              (128, 32, 8, 2), (64, 32, 8, 2, True)),
    (2, 128): ((128, 64, 8, 3), (128, 64, 8, 2), (128, 64, 8, 2), (128, 16, 8, 3, True),
               (128, 32, 8, 2), (32, 64, 8, 2)),
}
# fmt: on
_TABLES = {80: _SM80, 86: _SM86, 90: _SM90, 100: _SM100}


def largest_dim(kind: str, itemsize: int) -> int:
    """Curvature holds eight tiles, which at 256 columns of fp32 fit almost no GPU."""
    return 128 if (kind, itemsize) == ("curvature", 4) else 256


def _architecture(capability: int) -> int:
    """sm89, sm120 and any GPU that is not known here are treated as sm86."""
    if capability // 10 == 10:
        return 100
    return capability if capability in _TABLES else 86


@cache
def candidates(sweep: str, capability: int, itemsize: int, width: int) -> tuple[Config, ...]:
    """Best first. A mask, or another Triton version, can make one too large for the device."""
    if capability == INTERPRETER:
        return (_INTERPRETED,)
    row = itemsize, next(size for size in WIDTHS if size >= width)
    best, modest = (
        Config(*_TABLES[architecture][row][SWEEPS.index(sweep)])  # type: ignore[arg-type]
        for architecture in (_architecture(capability), 86)
    )
    shallower = best._replace(stages=max(1, best.stages - 1))
    smallest = _SMALLEST._replace(split=sweep.endswith("dk dv"))
    return tuple(dict.fromkeys((best, shallower, modest, smallest)))
