"""What it takes to intercept a torch function, in the forward pass and in its recomputation."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
Override = tuple[type, str, Callable[..., Any]]

# torch.nn.functional's name for it is one that other libraries rebind.
torch_sdpa: Any = torch._C._nn.scaled_dot_product_attention


def backward_pass_id() -> int:
    """Distinct for each call of backward, and -1 outside them."""
    return torch._C._current_graph_task_id()


def active_function_modes() -> list[TorchFunctionMode]:
    if not torch._C._is_torch_function_mode_enabled():
        return []
    return torch.overrides._get_current_function_mode_stack()


def without_function_modes() -> Any:
    """A context in which no `__torch_function__` runs."""
    return torch._C.DisableTorchFunction()


def deferred_code_overrides(applies: Callable[[], bool], wrap: Wrap) -> list[Override]:
    """Constructors that `wrap` the code kept for the backward pass, whenever `applies()`.

    Non-reentrant checkpointing keeps its function in a frame object. The reentrant kind, torch's
    or any other library's, is an autograd.Function, whose node the engine calls through `apply`.
    """
    frame_class = torch.utils.checkpoint._CheckpointFrame
    init_frame, init_node = frame_class.__init__, BackwardCFunction.__init__
    entry_points = [name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name)]

    def frame_constructor(frame: Any, *args: Any, **kwargs: Any) -> None:
        init_frame(frame, *args, **kwargs)
        if applies():
            frame.recompute_fn = wrap(frame.recompute_fn)

    def node_constructor(node: Any, *args: Any, **kwargs: Any) -> None:
        init_node(node, *args, **kwargs)
        if applies():
            for name in entry_points:
                setattr(node, name, wrap(_weakly_bound(getattr(node, name))))

    return [
        (frame_class, "__init__", frame_constructor),
        (BackwardCFunction, "__init__", node_constructor),
    ]


def _weakly_bound(method: Callable[..., Any]) -> Callable[..., Any]:
    """A node that referred to itself would hold its saved tensors until a garbage collection."""
    reference: Any = weakref.WeakMethod(method)
    return lambda *args: reference()(*args)


def is_ordinary_type(tensor: torch.Tensor) -> bool:
    """Whether it is a plain tensor, or what a compiler traces with in the place of one."""
    subclasses = torch._subclasses
    return type(tensor) in (
        torch.Tensor,
        torch.nn.Parameter,
        subclasses.fake_tensor.FakeTensor,
        subclasses.functional_tensor.FunctionalTensor,
    )
