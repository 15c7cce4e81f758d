"""Tile configurations."""

from __future__ import annotations

from typing import NamedTuple

from .target import INTERPRETER

WIDTHS = (64, 128, 256)


class Config(NamedTuple):
    own: int
    other: int
    warps: int
    stages: int
    split: bool = False


def candidates(sweep: str, capability: int, itemsize: int, width: int) -> list[Config]:
    if capability == INTERPRETER:
        return [Config(32, 16, 1, 1)]
    return [Config(64, 32, 4, 2), Config(16, 16, 4, 1)]
