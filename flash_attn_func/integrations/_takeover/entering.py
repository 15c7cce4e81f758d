"""The function that stands for one method of a module, and runs it in a mode if it needs that."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from types import CodeType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._functions.sdpa_subclasses import warn_of_nested
from ..._settings import run_inside, run_outside
from ..._torch_internals import forward_mode_active, transforms_active
from ..._torch_internals.dynamo import refuses_double_backward
from ..._torch_internals.interception import without_function_modes
from ..._torch_internals.modules import CALL
from .fast_path import LAYERS_WITH_A_FAST_PATH, has_nested_query
from .model_modes import ModelLayers, ModelMode

# Their modules take no derivative of their own accord, as a model of forces or a PINN may.
_LIBRARIES = ("torch.nn.", "transformers.", "diffusers.")
_FREED = (
    "this method's model has been freed; after replace_sdpa(model) or exact_derivatives(model) a "
    "method does not keep it alive, so keep the model"
)


def entering(
    entered_mode: type[ModelMode], module: nn.Module, name: str, hidden: Callable[..., Any] | None
) -> Callable[..., Any]:
    """`hidden` is what the instance had by that name, to be called in the place of the method."""
    owner = weakref.ref(module)
    # A passive method needs its mode only for derivatives that its caller is taking.
    source = getattr(type(module), "forward" if name == CALL else name).__module__
    is_passive = entered_mode is ModelLayers and str(source).startswith(_LIBRARIES)
    is_attention = isinstance(module, nn.MultiheadAttention)

    latest: list[Any] = [None]

    def look_up() -> None:
        latest[0] = getattr(type(owner()), name) if hidden is None else hidden

    look_up()

    # All in one frame, as after a graph break Dynamo would compile a helper anew for each module.
    def enter(*args: Any, **kwargs: Any) -> Any:
        instance = owner()
        if instance is None:
            raise ReferenceError(_FREED)
        bound = (instance, *args) if hidden is None else args
        if torch.compiler.is_dynamo_compiling():
            method = _method_in_graph(look_up, latest)
            if not _needs_entering_in_graph(entered_mode, is_passive):
                return method(*bound, **kwargs)
            with entered_mode():
                return method(*bound, **kwargs)
        method = getattr(type(instance), name) if hidden is None else hidden
        if is_passive and not _may_be_differentiated(instance, args, kwargs):
            return run_outside(ModelLayers, method, *bound, **kwargs)
        if is_attention and has_nested_query(args, kwargs):
            warn_of_nested()
            with without_function_modes():
                return method(*bound, **kwargs)
        if entered_mode.is_in_force():
            return method(*bound, **kwargs)
        return run_inside(entered_mode(), method, *bound, **kwargs)

    enter.__code__ = _own_code(enter.__code__, f"{type(module).__name__}_{name}")
    enter.__name__ = name
    if hidden is not None:
        vars(enter)["__wrapped__"] = hidden
    elif name != CALL:
        method = MethodType(getattr(type(module), name), module)
        enter.__doc__, vars(enter)["__signature__"] = method.__doc__, inspect.signature(method)
    return enter


@cache
def _own_code(code: CodeType, name: str) -> CodeType:
    """Dynamo keeps only a few graphs for each code object."""
    return code.replace(co_name=name)


def _method_in_graph(look_up: Callable[[], None], latest: list[Any]) -> Any:
    """Dynamo cannot read a method off a class that is `allow_in_graph`, as in diffusers."""
    from ..._functions.trace_time import run_while_tracing

    run_while_tracing(look_up)
    return latest[0]


def _needs_entering_in_graph(mode: type[ModelMode], is_passive: bool) -> bool:
    from ..._functions.trace_time import run_while_tracing
    from ..._torch_internals.side_effects import allowing_side_effects

    if (is_passive and run_while_tracing(_is_first_order_graph)) or mode.is_in_force():
        return False
    allowing_side_effects(partial(_enter_and_leave, mode()))
    return True


def _enter_and_leave(mode: ModelMode) -> None:
    """Inside a checkpoint, Dynamo refuses only the first change of the modes."""
    with mode:
        pass


def _is_first_order_graph() -> bool:
    if transforms_active() or forward_mode_active():
        return False
    return not torch.is_grad_enabled() or refuses_double_backward()


def _may_be_differentiated(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    if transforms_active() or forward_mode_active():
        return True
    if not torch.is_grad_enabled():
        return False
    if module.training or not isinstance(module, LAYERS_WITH_A_FAST_PATH):
        return True
    values = chain(args, kwargs.values(), module.parameters())
    return any(isinstance(x, Tensor) and x.requires_grad for x in values)
