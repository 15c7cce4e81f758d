"""What it takes to intercept a torch function, in the forward pass and in its recomputation."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import FrameType, FunctionType, GeneratorType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from .engine import LeanFunction
from .lookup import first_missing, private, require
from .transforms import derivative_modes

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

# torch.nn.functional's name for it is one that other libraries rebind.
torch_sdpa = private(
    "torch._C._nn.scaled_dot_product_attention",
    "finding torch's SDPA after another library has replaced it",
    F.scaled_dot_product_attention,
)
# A context in which no `__torch_function__` runs.
without_function_modes = private(
    "torch._C.DisableTorchFunction",
    "nn.MultiheadAttention on nested tensors",
    contextlib.nullcontext,
)

# Where torch's C++ functions are, as a mode gets them.
BUILT_IN_NAMESPACES = [
    private(f"torch._C.{name}", "exact derivatives", torch)
    for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "TensorBase")
]
_count_modes = private("torch._C._len_torch_function_stack", "entering a mode only once")
_mode_at = private("torch._C._get_function_stack_at", "entering a mode only once")
SEES_MODES = first_missing(_count_modes, _mode_at) is None

_FEATURE = "carrying use_backend or replace_sdpa into a checkpoint's rerun"
_CHECKPOINT_GLOBALS = vars(torch.utils.checkpoint)
_Frame = private("torch.utils.checkpoint._CheckpointFrame", _FEATURE)
_Node = private("torch.autograd.function.BackwardCFunction", _FEATURE)
_node_entry = private("torch.autograd.function.BackwardCFunction.apply", _FEATURE)
_engine = private("torch.autograd.Variable._execution_engine", _FEATURE)
CANNOT_DEFER = first_missing(_Node, _node_entry, _engine)
_popping = private("torch.overrides._pop_mode_temporarily", "leaving a mode after an interrupt")


def function_modes() -> list[Any]:
    """This thread's torch function modes, outermost first. Inside a mode, those beneath it."""
    return [_mode_at(index) for index in range(_count_modes())] if SEES_MODES else []


def finish_interrupted_dispatch(error: BaseException) -> None:
    """torch takes a mode off the stack while it runs, in a generator. If an interrupt leaves that
    suspended, it would put the mode back whenever it is collected."""
    code = getattr(inspect.unwrap(_popping), "__code__", None)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib):
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if isinstance(generator, GeneratorType) and generator.gi_code is code:
                generator.close()


def with_globals(function: Any, changes: dict[str, Any]) -> Callable[..., Any]:
    """A copy of a Python function of torch's, for which some global names mean something else."""
    namespace = {**function.__globals__, **changes}
    del namespace["__name__"]  # or Dynamo would take torch's module for this namespace
    copy = FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    namespace[function.__name__] = copy  # what it hands on to the modes below ours
    return copy


class _Engine(type(_engine) if _engine else object):  # type: ignore[misc]
    """The engine's Python object holds no state, and takes no attributes."""


class Override(NamedTuple):
    """An attribute of torch's, and how to make its replacement from its present value."""

    owner: Any
    name: str
    wrap: Callable[[Any], Any]


def deferred_code_overrides(keep: Wrap, start_backward: Wrap) -> tuple[Override, ...]:
    """Overrides that pass to `keep` any code that is kept for the backward pass, as it is kept,
    and to `start_backward` the function that starts such a pass.

    A reentrant checkpoint, torch's or any other library's, is an autograd.Function, whose node the
    engine calls through `apply`. The non-reentrant kind recomputes in the hook that unpacks a saved
    tensor. Other libraries do so in a tensor's hook, or in a module's, which is on such a node.
    """

    def start_afresh(engine: Any) -> Any:
        """Pipeline schedules call the engine directly."""
        wrapper: Any = _Engine()
        wrapper.run_backward = start_backward(engine.run_backward)
        return wrapper

    def keep_hook(register: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(register)(lambda owner, hook: register(owner, keep(hook)))

    def keep_unpack_hook(enter: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(enter)
        def enter_keeping(hooks: Any) -> Any:
            unpack = hooks.unpack_hook
            try:
                hooks.unpack_hook = keep(unpack)
                return enter(hooks)
            finally:
                hooks.unpack_hook = unpack

        return enter_keeping

    overrides = [
        Override(torch.Tensor, "register_hook", keep_hook),
        Override(torch.autograd.graph.saved_tensors_hooks, "__enter__", keep_unpack_hook),
    ]
    if _Node and _node_entry:
        overrides.append(Override(_Node, "__init__", _followed_by(partial(keep_rerun, keep))))
        overrides.append(Override(_Node, "register_hook", keep_hook))
    if _engine:
        overrides.append(Override(torch.autograd.Variable, "_execution_engine", start_afresh))
    return tuple(overrides)


def keep_rerun(keep: Wrap, owner: Any) -> None:
    """Pass to `keep` the code that a checkpoint's frame object, or a Function's node, will run."""
    if _Frame and isinstance(owner, _Frame):
        owner.recompute_fn = keep(owner.recompute_fn)
        return
    if issubclass(getattr(owner, "_forward_cls", object), LeanFunction):  # ours rerun nothing
        return
    for name in ("apply", "apply_boxed"):
        if hasattr(_Node, name):
            entry = vars(owner).get(name) or _weakly_bound(getattr(owner, name))
            if (kept := keep(entry)) is not entry:
                setattr(owner, name, kept)


def rerun_owners(frame: FrameType) -> list[Any]:
    """For `keep_rerun`: what may run again the code that this stack frame has called.

    None stands for a Function with a `setup_context`, whose node is out of reach in its `forward`.
    """
    code = frame.f_code
    if code.co_name == "forward" and code.co_varnames and _may_be_in_a_function():
        require(_Node)
        first = frame.f_locals.get(code.co_varnames[0])
        if isinstance(first, torch.nn.Module):
            return []
        return [first if isinstance(first, _Node) else None]
    return _checkpoint_frames(frame) if frame.f_globals is _CHECKPOINT_GLOBALS else []


def enclosing_checkpoints() -> Iterator[Any]:
    """For `keep_rerun`: the non-reentrant checkpoints that have called this."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is _CHECKPOINT_GLOBALS:
            yield from _checkpoint_frames(frame)
        frame = frame.f_back


def _checkpoint_frames(frame: FrameType) -> list[Any]:
    """A non-reentrant checkpoint keeps its function in an object, in a suspended generator."""
    paused = [x.gi_frame for x in frame.f_locals.values() if isinstance(x, GeneratorType)]
    if paused:
        require(_Frame)
    return [
        x for f in paused if f is not None for x in f.f_locals.values() if isinstance(x, _Frame)
    ]


def _may_be_in_a_function() -> bool:
    return not derivative_modes()[1] and not torch.is_inference_mode_enabled()


def _followed_by(after: Callable[[Any], None]) -> Wrap:
    def wrap(constructor: Callable[..., Any]) -> Callable[..., None]:
        @wraps(constructor)
        def construct(instance: Any, *args: Any, **kwargs: Any) -> None:
            constructor(instance, *args, **kwargs)
            after(instance)

        return construct

    return wrap


def _weakly_bound(method: Callable[..., Any]) -> Callable[..., Any]:
    """A node that referred to itself would hold its saved tensors until a garbage collection."""
    reference: Any = weakref.WeakMethod(method)
    return lambda *args: reference()(*args)
