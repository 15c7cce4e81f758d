"""What Dynamo has met so far in the frame that it is tracing."""

from __future__ import annotations

from .lookup import private

_FEATURE = "refusing an autograd.Function in a compiled score_mod"


def trace_progress() -> tuple[str, int]:
    """A name for this trace, which a graph break ends, and how many autograd.Functions it has
    replaced by their `forward`, which loses their derivative.

    Dynamo must run this rather than trace it. Its names are looked up late, as it loads late.
    """
    name = private("torch._guards.CompileContext.current_compile_id", _FEATURE, str)
    translator = private(
        "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx", _FEATURE
    )
    context = private("torch._dynamo.variables.AutogradFunctionContextVariable", _FEATURE)
    if not (translator and context):
        return str(name()), 0
    tracked = translator().output.side_effects.id_to_variable.values()
    return str(name()), sum(isinstance(variable, context) for variable in tracked)
