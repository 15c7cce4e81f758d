"""Reaches the code that autograd keeps for the backward pass, such as a checkpoint's rerun.

On a newer torch, _settings/proof.py proves all of this at once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import FrameType, GeneratorType
from typing import Any

import torch
import torch.utils.checkpoint

from .engine import LeanFunction
from .interception import Override
from .lookup import first_missing, private, require
from .stack import first_argument, frames_of, is_forward, module_of
from .transforms import derivative_modes

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

FEATURE = "carrying use_backend or replace_sdpa into a checkpoint's rerun"
_CHECKPOINTS = torch.utils.checkpoint.checkpoint.__module__
_Frame = private("torch.utils.checkpoint._CheckpointFrame", FEATURE)
_Node = private("torch.autograd.function.BackwardCFunction", FEATURE)
_node_entry = private("torch.autograd.function.BackwardCFunction.apply", FEATURE)
_engine = private("torch.autograd.Variable._execution_engine", FEATURE)
CANNOT_DEFER = first_missing(_Node, _node_entry, _engine)


class _Engine(type(_engine) if _engine else object):  # type: ignore[misc]
    """The engine's Python object holds no state, and takes no attributes."""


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
    if is_forward(frame) and _may_be_in_a_function():
        require(_Node)
        first = first_argument(frame)
        if isinstance(first, torch.nn.Module):
            return []
        return [first if isinstance(first, _Node) else None]
    return _checkpoint_frames(frame) if module_of(frame) == _CHECKPOINTS else []


def node_that_runs(frame: FrameType, method: str) -> Any:
    """If the frame is that method of a Function, and has its node as `ctx`, that node."""
    if not _Node or frame.f_code.co_name != method or not frame.f_code.co_varnames:
        return None
    first = first_argument(frame)
    return first if isinstance(first, _Node) else None


def may_rerun(frame: FrameType) -> bool:
    """Whether it is that of a checkpoint or of a Function's `apply`, by public names alone."""
    return module_of(frame) in (_CHECKPOINTS, torch.autograd.Function.__module__)


def enclosing_checkpoints() -> Iterator[Any]:
    """For `keep_rerun`: the non-reentrant checkpoints that have called this."""
    for frame in frames_of(_CHECKPOINTS):
        yield from _checkpoint_frames(frame)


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
