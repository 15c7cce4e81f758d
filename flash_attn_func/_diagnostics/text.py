"""Tables and a progress bar."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

Step = TypeVar("Step")
_BAR = 24  # characters


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def with_progress(steps: Sequence[Step]) -> Iterator[Step]:
    """Draw a bar on stderr if that is a terminal, so that redirected output stays clean."""
    if not sys.stderr.isatty():
        yield from steps
        return
    width = shutil.get_terminal_size().columns - 1

    def draw(line: str) -> None:
        print(f"{line:<{width}.{width}}", end="\r", file=sys.stderr, flush=True)

    for done, step in enumerate(steps):
        draw(f"[{'#' * (_BAR * done // len(steps)):.<{_BAR}}] {done}/{len(steps)} {step}")
        yield step
    draw("")
