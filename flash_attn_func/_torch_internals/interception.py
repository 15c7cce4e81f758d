"""What it takes to intercept a torch function, in the forward pass and in its recomputation."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from .lookup import private, require

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

# torch.nn.functional's name for it is one that other libraries rebind.
torch_sdpa = private(
    "torch._C._nn.scaled_dot_product_attention",
    "finding torch's SDPA after another library has replaced it",
    F.scaled_dot_product_attention,
)
# A context in which no `__torch_function__` runs.
without_function_modes = private(
    "torch._C.DisableTorchFunction", "nn.MultiheadAttention on nested tensors", nullcontext
)

_FEATURE = "carrying use_backend or replace_sdpa into a checkpoint's rerun"
_Frame = private("torch.utils.checkpoint._CheckpointFrame", _FEATURE)
_Node = private("torch.autograd.function.BackwardCFunction", _FEATURE)
_node_entry = private("torch.autograd.function.BackwardCFunction.apply", _FEATURE)
_engine = private("torch.autograd.Variable._execution_engine", _FEATURE)


class Override(NamedTuple):
    """An attribute of torch's, and how to make its replacement from its present value."""

    owner: Any
    name: str
    wrap: Callable[[Any], Any]


def deferred_code_overrides(keep: Wrap, start_backward: Wrap) -> tuple[Override, ...]:
    """Overrides that pass to `keep` any code that is kept for the backward pass, as it is kept,
    and to `start_backward` the function that starts such a pass.

    Non-reentrant checkpointing keeps its function in a frame object. The reentrant kind, torch's
    or any other library's, is an autograd.Function, whose node the engine calls through `apply`.
    Other libraries recompute in a hook: a tensor's, a module's, which is on such a node, or the one
    that unpacks a saved tensor.
    """
    require(_Frame, _Node, _node_entry, _engine)
    entry_points = [name for name in ("apply", "apply_boxed") if hasattr(_Node, name)]

    # Pipeline schedules call the engine directly. Its Python object holds no state.
    class Engine(type(_engine)):  # type: ignore[misc]
        run_backward = staticmethod(start_backward(_engine.run_backward))

    def keep_frame(frame: Any) -> None:
        frame.recompute_fn = keep(frame.recompute_fn)

    def keep_node(node: Any) -> None:
        for name in entry_points:
            entry = _weakly_bound(getattr(node, name))
            if (kept := keep(entry)) is not entry:
                setattr(node, name, kept)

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

    return (
        Override(torch.Tensor, "register_hook", keep_hook),
        Override(torch.autograd.graph.saved_tensors_hooks, "__enter__", keep_unpack_hook),
        Override(_Frame, "__init__", _followed_by(keep_frame)),
        Override(_Node, "__init__", _followed_by(keep_node)),
        Override(_Node, "register_hook", keep_hook),
        Override(torch.autograd.Variable, "_execution_engine", lambda _: Engine()),
    )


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
