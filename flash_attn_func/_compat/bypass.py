"""Tells the user, once for each cause, that attention has gone round us."""

from __future__ import annotations

import torch

from .._warnings import warn_once


def warn_of_bypass(message: str) -> None:
    """Compiled code warns while it is traced, and its graph stays whole."""
    if torch.compiler.is_dynamo_compiling():
        from .._torch_internals.trace_time import run_while_tracing

        run_while_tracing(warn_once, message)
    else:
        warn_once(message)
