"""Imported only while Dynamo traces, since the name that it looks up needs Dynamo loaded."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .lookup import proven


def _call(function: Callable[[], object]) -> object:
    return function()


# Calls a function whose side effect Dynamo would refuse inside a checkpoint or `torch.cond`.
allowing_side_effects: Callable[[Callable[[], object]], object] = (
    proven(
        "torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer",
        "compiling a score_mod inside a checkpoint",
        lambda allowing: allowing(lambda: "called") == "called",
        _call,
    )
    if torch.__version__ >= "2.13"
    else _call
)
