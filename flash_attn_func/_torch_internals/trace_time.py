"""Import this only in code that Dynamo is tracing: the decorator loads all of Dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.assume_constant_result
def run_while_tracing(function: Callable[..., Any], *constants: Any) -> Any:
    """Dynamo runs this rather than trace it, and keeps the result as a constant."""
    return function(*constants)
