"""Copies a kernel with a program inlined.

Triton 3.2 can pass neither a function nor a tuple to a kernel. So the copy is compiled from the
kernel's own source, among new hooks, and with the word `captured` spread into their arguments.
"""

from __future__ import annotations

import hashlib
import inspect
import linecache
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from ..._mods.program import Stage
from .hooks import WRITERS, Body
from .kernels import mods, pointwise


@lru_cache(maxsize=1024)
def inlined(kernel: Any, stage: Stage) -> Any:
    source = inspect.getsource(kernel.fn)
    arguments: dict[str, str] = {}
    for name, write in WRITERS.items():
        if name not in kernel.fn.__code__.co_names:
            continue
        hook = getattr(mods, name).fn
        body = Body(stage, tile=hook.__code__.co_varnames[0])
        if result := write(body):
            statements = (f"    {line}\n" for line in (*body.lines, f"return {result}"))
            source = f"@triton.jit\n{_heading(hook)}\n{''.join(statements)}\n\n{source}"
            arguments |= body.arguments
    if arguments:
        parameters = ", ".join(f"{name}: {kind}" for name, kind in arguments.items())
        source = source.replace("captured: tl.tensor", parameters)
        source = re.sub(r"\bcaptured\b", ", ".join(arguments), source)
    return _defined(kernel.fn, f"from __future__ import annotations\n\nimport triton\n\n{source}")


def _heading(hook: Callable[..., Any]) -> str:
    types = {name: kind for name, kind in hook.__annotations__.items() if name != "return"}
    return f"def {hook.__name__}({', '.join(f'{name}: {kind}' for name, kind in types.items())}):"


@cache
def _defined(original: Callable[..., None], source: str) -> Any:
    """Passes that need the same of a kernel share its copy, and so its binaries."""
    file = f"<flash_attn_func {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for Triton
    scope = original.__globals__ | {"mods": mods, "pointwise": pointwise}
    exec(compile(source, file, "exec"), scope)
    return scope[original.__name__]
