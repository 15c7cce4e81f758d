"""What Dynamo has met so far in the frame that it is tracing."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .lookup import private, require

_FEATURE = "noticing what escapes the recording of a compiled score_mod"


def stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor without values, which Dynamo keeps as one node. No other node should use it."""
    return torch.empty(shape, dtype=dtype, device=device)


def trace_progress() -> tuple[str, int, int]:
    """A name for this trace, which a graph break ends; how many autograd.Functions it has replaced
    by their `forward`; and how many operations it has applied to a `stand_in`.

    Dynamo must run this rather than trace it. Its names are looked up late, as it loads late.
    """
    name = private("torch._guards.CompileContext.current_compile_id", _FEATURE)
    tracer = private("torch._dynamo.symbolic_convert.InstructionTranslator.current_tx", _FEATURE)
    context = private("torch._dynamo.variables.AutogradFunctionContextVariable", _FEATURE)
    require(name, tracer, context)
    output = tracer().output
    tracked = output.side_effects.id_to_variable.values()
    stand_ins = output.graph.find_nodes(op="call_function", target=stand_in)
    uses = [user.meta.get("example_value") for node in stand_ins for user in node.users]
    return (
        str(name()),
        sum(isinstance(variable, context) for variable in tracked),
        sum(not isinstance(result, (torch.Size, int, torch.SymInt)) for result in uses),
    )
