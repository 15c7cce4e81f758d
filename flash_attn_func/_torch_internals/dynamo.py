"""What Dynamo has met so far in the frame that it is tracing, and which frames it leaves alone."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from torch import Tensor

from .lookup import IS_NEWER_THAN_TESTED, private, shortcut

_FEATURE = "noticing what escapes the recording of a compiled score_mod"
_TRACER = "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx"
_NAME, _IS_PROVEN = "_flash_attn_func_name", "_flash_attn_func_is_proven"  # on Dynamo's output
_names = map(str, count())

Progress = tuple[str, int, int]


def stand_in(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, label: int | Tensor = 0
) -> Tensor:
    """A tensor without values, which Dynamo keeps as one node. No other node should use it."""
    return torch.empty(shape, dtype=dtype, device=device)


def origin_of(tensor: Tensor) -> tuple[Any, ...] | None:
    """If Dynamo took this tensor out of a `stand_in`: its label, then each index or attribute."""
    from .trace_time import run_while_tracing

    if not run_while_tracing(_has_parts):
        return None
    stand_in((), torch.float32, torch.device("cpu"), tensor)  # so that the graph shows its node
    return run_while_tracing(_origin_of_last_label)


def _origins(graph: Any) -> dict[Any, tuple[Any, ...]]:
    """By node, for each `stand_in` and for each part of one."""
    nodes = graph.find_nodes(op="call_function", target=stand_in)
    origins = {node: tuple(node.args[3:]) for node in nodes}
    for node in nodes:  # which grows
        for user in node.users:
            is_element = user.target is operator.getitem and type(user.args[1]) is int
            if is_element or (user.target is getattr and user.args[1] in ("T", "mT")):
                origins[user] = *origins[node], user.args[1]
                nodes.append(user)
    return origins


def _has_parts() -> bool:
    try:
        return any(len(origin) > 1 for origin in _origins(_output().graph).values())
    except (AttributeError, RuntimeError, TypeError):
        return False  # `_progress` fails too, so the recording is not used


def _origin_of_last_label() -> tuple[Any, ...] | None:
    graph = _output().graph
    label = graph.find_nodes(op="call_function", target=stand_in)[-1].args[3]
    return _origins(graph).get(label)


def trace_progress() -> Progress:
    """A name for this trace, which a graph break ends; how many autograd.Functions it has replaced
    by their `forward`; and how many operations it has applied to a `stand_in`.

    Where these cannot be trusted, the name changes each time, as if the graph had been broken.
    """
    from .trace_time import run_while_tracing

    if IS_NEWER_THAN_TESTED and run_while_tracing(_awaits_proof):
        before = run_while_tracing(_progress)
        _Negation.apply(stand_in((), torch.float32, torch.device("cpu")))
        run_while_tracing(_end_proof, before)
    return run_while_tracing(_progress)


class _Negation(torch.autograd.Function):
    """Tracing it must raise both counts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return -x


def _output() -> Any:
    """Dynamo's names are looked up late, as it loads late."""
    return private(_TRACER, _FEATURE)().output


def _progress() -> Progress:
    try:
        output = _output()
        context = private("torch._dynamo.variables.AutogradFunctionContextVariable", _FEATURE)
        tracked = output.side_effects.id_to_variable.values()
        known = _origins(output.graph)
        users = [user for node in known for user in node.users if user not in known]
        uses = [user.meta.get("example_value") for user in users]
        functions = sum(isinstance(variable, context) for variable in tracked)
    except (AttributeError, RuntimeError, TypeError):
        return next(_names), 0, 0
    notes = vars(output)
    return (
        notes.setdefault(_NAME, next(_names)) if notes.get(_IS_PROVEN, True) else next(_names),
        functions,
        sum(not isinstance(result, (torch.Size, int, torch.SymInt)) for result in uses),
    )


def _awaits_proof() -> bool:
    """Whether this trace is still to be proven, and can be read at all."""
    return _progress() == _progress() and _IS_PROVEN not in vars(_output())


def _end_proof(before: Progress) -> None:
    _, functions, escapes = _progress()
    vars(_output())[_IS_PROVEN] = functions > before[1] and escapes > before[2]


def refuses_double_backward() -> bool:
    """Whether the graph that Dynamo is tracing is known to go to a compiler that does so."""
    tracer = shortcut(_TRACER)
    if not tracer:
        return False
    compiler = tracer().output.compiler_fn
    if bucketer := getattr(inspect.unwrap(compiler), "__self__", None):  # DDP's
        compiler = getattr(bucketer, "backend_compile_fn", None)
    return getattr(compiler, "__name__", None) in ("inductor", "aot_eager")


def higher_order_type() -> Any:
    """For `isinstance`: the operators that take functions, as a compiled checkpoint is one."""
    return private("torch._ops.HigherOrderOperator", "replace_sdpa in a compiled checkpoint", ())


def never_a_frame_of_its_own(function: Callable[..., Any], nor_its_callees: bool = True) -> None:
    """Dynamo still traces into it, but does not compile it when uncompiled code calls it.

    `torch.compiler.disable` would break the graph instead, and load Dynamo.
    """

    def find(name: str) -> Any:
        return private(f"torch._C._dynamo.eval_frame.{name}", "compiling less after a graph break")

    # Whatever a changed name may do instead, it can at worst have the frame compiled after all.
    with suppress(AttributeError, RuntimeError, TypeError):
        if torch.__version__ < "2.7":
            find("skip_code")(function.__code__)
        else:
            apply, strategy = find("set_code_exec_strategy"), find("_FrameExecStrategy")
            actions = find("_FrameAction")
            callees = actions.SKIP if nor_its_callees else actions.DEFAULT
            apply(function.__code__, strategy(actions.SKIP, callees))


def count_as_compiled() -> None:
    """A call under `fullgraph=True` that compiles no frame raises, on a torch that counts them."""
    if torch.__version__ >= "2.11":
        path = "torch._C._dynamo.eval_frame.set_fullgraph_compiled_frame_count"
        set_count = private(path, "replace_sdpa on a compiled flex_attention", lambda _: -1)
        if set_count(-1) >= 0:  # a count that is running takes no other value
            set_count(1)
