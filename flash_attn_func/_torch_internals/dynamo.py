"""What Dynamo has met so far in the frame that it is tracing, and which frames it leaves alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .lookup import first_missing, private, require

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


def refuses_double_backward() -> bool:
    """Whether the graph that Dynamo is tracing is known to go to a compiler that does so."""
    tracer = private("torch._dynamo.symbolic_convert.InstructionTranslator.current_tx", _FEATURE)
    if not tracer:
        return False
    compiler = tracer().output.compiler_fn
    if bucketer := getattr(inspect.unwrap(compiler), "__self__", None):  # DDP's
        compiler = getattr(bucketer, "backend_compile_fn", None)
    return getattr(compiler, "__name__", None) in ("inductor", "aot_eager")


def higher_order_type() -> Any:
    """For `isinstance`: the operators that take functions, as a compiled checkpoint is one."""
    return private("torch._ops.HigherOrderOperator", "replace_sdpa in a compiled checkpoint", ())


def never_a_frame_of_its_own(function: Callable[..., Any]) -> None:
    """Dynamo still traces into it, but does not compile it when uncompiled code calls it.

    `torch.compiler.disable` would break the graph instead, and load Dynamo.
    """
    feature = "compiling less after a graph break"
    if torch.__version__ < "2.7":
        if skip := private("torch._C._dynamo.eval_frame.skip_code", feature):
            skip(function.__code__)
        return
    apply = private("torch._C._dynamo.eval_frame.set_code_exec_strategy", feature)
    strategy = private("torch._C._dynamo.eval_frame._FrameExecStrategy", feature)
    action = private("torch._C._dynamo.eval_frame._FrameAction", feature)
    if first_missing(apply, strategy, action) is None:
        apply(function.__code__, strategy(action.SKIP, action.SKIP))  # nor what it calls
