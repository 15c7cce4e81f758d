"""Compares every usable back end with the reference."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch

from .._backends.probe.comparison import uses_tf32
from .._backends.registry import NAMES
from .calls import Call, calls
from .info import reasons_by_dtype, supports
from .measure import DERIVATIVES, Yardstick, why_not_served
from .text import columns, dtype_name, with_progress


class _Comparison(NamedTuple):
    call: Call
    backend: str | None  # None is the automatic choice, which may mix back ends
    kind: str

    @property
    def row(self) -> tuple[str, ...]:
        call = self.call
        return self.backend or "automatic", call.name, call.lengths, dtype_name(call.dtype)

    def __str__(self) -> str:
        backend, name, lengths, _ = self.row
        return f"{backend}: {self.kind} pass of '{name}' at {lengths}"


def _half_dtype(device: torch.device) -> torch.dtype:
    """bfloat16, unless a back end on this device has only the other half type."""
    for name in NAMES:
        reasons = reasons_by_dtype(name, device)
        if reasons[torch.bfloat16] and not reasons[torch.float16]:
            return torch.float16
    return torch.bfloat16


def _comparisons(device: torch.device, backends: Sequence[str | None]) -> Iterator[_Comparison]:
    for listed in calls(_half_dtype(device)):
        if supports(device, listed.dtype):
            allows_tf32 = device.type == "cuda" and uses_tf32(listed.dtype)
            call = replace(listed.to(device), allows_tf32=allows_tf32)
            for kind, backend in product(DERIVATIVES, backends):
                if backend is None or why_not_served(call, backend, kind) is None:
                    yield _Comparison(call, backend, kind)


def _outcome(comparison: _Comparison, yardstick: Yardstick) -> tuple[str, str | None]:
    """The table's cell, and what went wrong."""
    try:
        ratio = yardstick.error_ratio(comparison.backend)
    except Exception:  # one back end's failure must not hide the others' results
        return "ERROR", f"{comparison} raised:\n{traceback.format_exc(limit=-4)}"
    if ratio <= 1:
        return f"ok {ratio:.2f}", None
    return "MISMATCH", f"{comparison} is off by {ratio:.3g} times the allowed error"


def check(device: torch.device, backends: Sequence[str] | None = None) -> bool:
    """Print the table and any failures. True if something was compared and all of it agreed."""
    asked: Sequence[str | None] = backends if backends else [*NAMES, None]
    names = list(dict.fromkeys(asked))
    comparisons = list(_comparisons(device, names))
    tried = {comparison.backend for comparison in comparisons}
    failures = [
        f"{name} serves no call on {device}" for name in backends or () if name not in tried
    ]
    in_order = sorted(comparisons, key=lambda comparison: names.index(comparison.backend))
    table = {comparison.row: dict.fromkeys(DERIVATIVES, "-") for comparison in in_order}
    yardstick = None
    for comparison in with_progress(comparisons):
        call, _, kind = comparison
        if yardstick is None or yardstick.call is not call or yardstick.kind != kind:
            yardstick = Yardstick(call, kind)
        table[comparison.row][kind], failure = _outcome(comparison, yardstick)
        if failure:
            failures.append(failure)

    rows = [(*row, *cells.values()) for row, cells in table.items()]
    print(columns([("back end", "call", "lengths", "dtype", *DERIVATIVES), *rows]))
    print("\nA number is the share of the allowed error that was used. '-' is a pass not served.")
    for failure in failures:
        print(f"\n{failure}")
    verdict = f"FAILED: {len(failures)} problems in" if failures else "Passed all"
    print(f"\n{verdict} {len(comparisons)} comparisons on {device}.")
    return not failures
