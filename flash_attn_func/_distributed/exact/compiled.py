"""A functional collective inside a compiled derivative, where the bare operator gives zeros."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch

from ..._settings import OurMode, run_outside
from ..._torch_internals import transforms_active
from ..._torch_internals.collectives import OPERATOR_TYPES, collective_name
from ..._tracing import dynamo_leaves
from .functional import call_collective
from .tangents import inexact_among


def path_of_collective(function: object) -> str | None:
    """Its name under `torch.ops`, if it is a collective."""
    is_collective = type(function) in OPERATOR_TYPES and collective_name(function) is not None
    return str(function) if is_collective else None


def exact_collective(path: str, /, *args: Any, **kwargs: Any) -> Any:
    """One node to Dynamo, which would drop a Function's rules."""
    if not transforms_active() and list(inexact_among([*args, *kwargs.values()])):
        raise RuntimeError(  # Dynamo would take a NotImplementedError for a graph break
            f"a compiled {path} would drop a tangent of torch.autograd.forward_ad; call "
            "torch.func.jvp inside the compiled function"
        )
    operator = reduce(getattr, path.split("."), torch.ops)
    return run_outside(OurMode, call_collective, collective_name(operator), operator, args, kwargs)


COLLECTIVE_LEAF = len(dynamo_leaves.LEAVES)
dynamo_leaves.LEAVES.append(exact_collective)
