"""Tile configurations, chosen by the inner loops that `benchmarks.triton_resources` counts.

"128x64 w8 s3" means that a program owns 128 tokens and visits 64 at a time, with 8 warps and 3
pipeline stages. Judge a configuration by the instructions and spills in its inner loop: a register
spilled outside the loop costs little. Those are only counts, and no configuration has been timed.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from .target import INTERPRETER

SWEEPS = "forward", "tangent", "backward dq", "backward dk dv", "curvature dq", "curvature dk dv"
FUSED_SWEEPS = "fused tangent", "fused curvature dq", "fused curvature dk dv"
WIDTHS = 64, 128, 256  # a head dim takes the row of the next width up


class Config(NamedTuple):
    own: int  # tokens in the tile that a program owns
    other: int  # tokens in each tile that it visits
    warps: int
    stages: int
    split: bool = False  # dk and dv take a launch each, which halves the accumulators

    def __str__(self) -> str:
        return f"{self.own}x{self.other} w{self.warps} s{self.stages}{' split' * self.split}"


_MOST_MODIFIED_PAIRS = 1024  # for each warp; a score_mod's indices and values need registers too
_SMALLEST = Config(16, 16, 4, 1, split=True)
# Small and unequal, so that short sequences span several tiles.
_INTERPRETED = Config(32, 16, 4, 1)

# By (element size, width), one entry for each of SWEEPS.
_Table = dict[tuple[int, int], tuple[tuple[int, ...], ...]]
# fmt: off
_SM86: _Table = {  # 99 KiB of shared memory
    (2, 64): ((128, 32, 4, 3), (128, 32, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3),
              (128, 32, 8, 3), (128, 16, 8, 3)),
    (2, 128): ((128, 64, 8, 3), (128, 32, 8, 2), (128, 32, 8, 3), (128, 32, 8, 2),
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
    (2, 128): (*_SM86[2, 128][:4], (128, 16, 8, 3), (128, 16, 8, 2)),
    (2, 256): ((128, 32, 8, 2), *_SM86[2, 256][1:]),
    (4, 256): (_SM86[4, 256][0], (16, 16, 4, 2), *_SM86[4, 256][2:]),
}
_SM90: _Table = _SM80 | {  # 227 KiB; wgmma needs 64 own tokens for every 4 warps
    (2, 64): ((128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3), (128, 64, 8, 3),
              (128, 64, 8, 3), (128, 32, 8, 2)),
    (2, 128): ((128, 64, 8, 3), (128, 64, 8, 2), (128, 64, 8, 3), (128, 64, 8, 2),
               (128, 32, 8, 3), (128, 32, 8, 2)),
    (2, 256): ((128, 64, 8, 2), (128, 16, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2, True),
               (64, 16, 4, 2), (64, 16, 4, 2, True)),
    (4, 64): (*_SM80[4, 64][:4], (64, 16, 4, 2), (64, 16, 4, 2, True)),
    (4, 128): ((64, 16, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2, True),
               (16, 16, 4, 2), (16, 16, 4, 2)),
}
_SM100: _Table = _SM80 | {  # 227 KiB, and 512 columns of tensor memory
    (2, 64): ((128, 64, 8, 3), (128, 64, 8, 2), (128, 64, 8, 3), (128, 32, 8, 3),
              (128, 32, 8, 2), (128, 32, 8, 2)),
    (2, 128): ((128, 64, 8, 3), (128, 64, 8, 2), (128, 64, 8, 2), (128, 32, 8, 3),
               (128, 32, 8, 2), (128, 32, 8, 2)),
}
_GFX942: _Table = {  # 64 KiB; a warp has 64 threads, each with 512 registers if there are 4
    (2, 64): ((128, 64, 4, 2), (128, 32, 4, 2), (128, 32, 4, 2), (128, 32, 4, 1),
              (128, 32, 4, 1), (64, 16, 4, 1)),
    (2, 128): ((128, 32, 4, 2), (128, 32, 4, 1), (128, 32, 4, 1), (128, 32, 4, 1),
               (64, 16, 4, 1), (64, 16, 4, 1)),
    (2, 256): ((64, 32, 4, 1), (64, 16, 4, 1), (64, 16, 4, 1), (64, 16, 4, 1),
               (32, 16, 4, 1), (32, 16, 4, 1, True)),
    (4, 64): ((64, 32, 4, 1), *[(64, 16, 4, 1)] * 5),
    (4, 128): (*[(64, 16, 4, 1)] * 4, (32, 16, 4, 1), (32, 16, 4, 1)),
    (4, 256): ((32, 16, 4, 1), *[(16, 16, 4, 1)] * 3),
}
_GFX950: _Table = _GFX942 | {  # 160 KiB
    (2, 128): ((128, 64, 4, 2), (128, 32, 4, 2), (128, 32, 4, 2), (128, 32, 4, 1),
               (64, 16, 4, 2), (64, 16, 4, 1)),
}
# For each of FUSED_SWEEPS, as far as its loop costs less than the loops that it replaces.
_FUSED: dict[str, _Table] = {
    "sm80": {(2, 64): ((128, 64, 8, 2),)},
    "sm86": {(2, 64): ((128, 64, 8, 2),)},
    "sm90": {
        (2, 64): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 2)),
        (2, 128): ((128, 64, 8, 2),),
        (4, 64): ((64, 16, 4, 2),),
    },
    "sm100": {(2, 64): ((128, 64, 8, 2),), (2, 128): ((128, 64, 8, 2),)},
    "gfx942": {(2, 64): ((128, 32, 4, 2),), (2, 128): ((128, 32, 4, 1),)},
    "gfx950": {(2, 64): ((128, 32, 4, 2),), (2, 128): ((128, 32, 4, 2),)},
}
# fmt: on
TABLES = {
    "sm80": _SM80,
    "sm86": _SM86,
    "sm90": _SM90,
    "sm100": _SM100,
    "gfx942": _GFX942,
    "gfx950": _GFX950,
}


def largest_dim(kind: str, itemsize: int) -> int:
    """Curvature holds eight tiles, which at 256 columns of fp32 fit almost no GPU."""
    return 128 if (kind, itemsize) == ("curvature", 4) else 256


def _family(architecture: str) -> str:
    """sm89, sm120 and any NVIDIA GPU that is not known here are treated as sm86."""
    if architecture[:-1] == "sm10":
        return "sm100"
    return architecture if architecture in TABLES else "sm86"


def survey_block(architecture: str) -> int:
    """The side of the blocks that a survey tells apart."""
    return _INTERPRETED.own if architecture == INTERPRETER.architecture else 64


@cache
def candidates(
    sweep: str, architecture: str, itemsize: int, width: int, has_score_mod: bool = False
) -> tuple[Config, ...]:
    """Best first. A mask, or another Triton version, can make one too large for the device.

    A fused sweep has none where it would not pay, and no small ones: separate sweeps do better."""
    if architecture == INTERPRETER.architecture:
        return (_INTERPRETED,)
    family, row = _family(architecture), (itemsize, next(n for n in WIDTHS if n >= width))
    if sweep in FUSED_SWEEPS:
        entries, column = _FUSED[family].get(row, ()), FUSED_SWEEPS.index(sweep)
        return _at_two_depths(entries[column], has_score_mod) if column < len(entries) else ()
    best, modest = (
        table[row][SWEEPS.index(sweep)]
        for table in (TABLES[family], _GFX942 if family.startswith("gfx") else _SM86)
    )
    smallest = _SMALLEST._replace(split=sweep.endswith("dk dv"))
    return tuple(dict.fromkeys((*_at_two_depths(best, has_score_mod), _config(modest), smallest)))


def _config(entry: tuple[int, ...]) -> Config:
    return Config(*entry)  # type: ignore[arg-type]


def _at_two_depths(entry: tuple[int, ...], has_score_mod: bool) -> tuple[Config, ...]:
    best = _config(entry)
    if has_score_mod and best.own * best.other > _MOST_MODIFIED_PAIRS * best.warps:
        best = best._replace(other=best.other // 2)
    return (best, best._replace(stages=best.stages - 1)) if best.stages > 1 else (best,)
