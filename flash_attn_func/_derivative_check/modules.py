"""Finds the modules that a function runs, and runs it without changing them."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, CodeType
from typing import Any

from torch import nn


def modules_behind(value: object, seen: set[int] | None = None) -> Iterator[nn.Module]:
    """Those that it is, is bound to, closes over or names, also through its own helpers."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module):
        yield value
        return
    for reference in _references(value):
        yield from modules_behind(reference, seen)


def _references(value: object) -> list[object]:
    if isinstance(value, (list, tuple, dict)):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__self__, getattr(value.__self__, "__dict__", None)]
    if not inspect.isfunction(value):
        return []
    cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
    named = [value.__globals__.get(name) for name in _names(value.__code__)]
    own = [x for x in named if getattr(x, "__globals__", value.__globals__) is value.__globals__]
    return [*cells, *own, *(value.__defaults__ or ())]


def _is_filled(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class Holder(nn.Module):
    """Lets `functional_call` put other tensors into the modules while any function runs."""

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()

    def names(self) -> dict[nn.Module, str]:
        """Each module's path in the outermost one that has it."""
        return {part: name for root in self.held for name, part in root.named_modules()}

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Drops what a run keeps in the modules, such as a table of rotary angles."""
        tables: list[Any] = [vars(module) for module in self.modules()]
        tables += [
            x for table in tables for x in table.values() if isinstance(x, (dict, set, list))
        ]
        before = [table.copy() for table in tables]
        try:
            yield
        finally:
            for table, contents in zip(tables, before, strict=True):
                table.clear()
                (table.extend if isinstance(table, list) else table.update)(contents)
