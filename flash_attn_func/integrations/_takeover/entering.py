"""Functions that stand for a method of a module, and run it in a mode if it needs that."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator
from functools import cache, partial
from inspect import getattr_static, isfunction, signature
from itertools import chain
from types import CodeType, GeneratorType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._exact import may_be_differentiated
from ..._settings import drive, run_outside
from ..._torch_internals import forward_mode_active, transforms_active
from ..._torch_internals.dynamo import refuses_double_backward
from ..._torch_internals.interception import innermost_mode
from ..._torch_internals.modules import CALL, module_being_called
from ..._torch_internals.tracers import is_jit_tracing
from .fast_path import LAYERS_WITH_A_FAST_PATH, call_on_nested, has_nested_query
from .model_modes import ModelLayers, ModelMode

# Their modules take no derivative of their own accord, as a model of forces or a PINN may.
LIBRARIES = ("torch.nn.", "transformers.", "diffusers.")
_FREED = (
    "this method's model has been freed; after replace_sdpa(model) or exact_derivatives(model) a "
    "method does not keep it alive, so keep the model"
)


def for_instance(
    entered_mode: type[ModelMode],
    module: nn.Module,
    name: str,
    hidden: Callable[..., Any] | None,
    adopt: Callable[[nn.Module], object],
) -> Callable[..., Any]:
    """`hidden` is what the instance had by that name, to be called in the place of the method.

    `adopt` gives functions of its own to a module that has taken this one with a `__dict__`.
    """
    owner = weakref.ref(module)
    is_passive = entered_mode is ModelLayers and _is_from_a_library(type(module), name)
    is_bound = hidden is not None or not isfunction(getattr_static(type(module), name))
    always_wants_mode = not (is_passive or isinstance(module, nn.MultiheadAttention))
    latest: list[Any] = [None]

    def look_up() -> None:
        latest[0] = getattr(type(owner()), name) if hidden is None else hidden

    def enter(*args: Any, **kwargs: Any) -> Any:
        instance = owner()
        is_traced = is_dynamo_compiling()
        if (
            name == CALL
            and not is_traced
            and (called := module_being_called(instance)) is not instance
        ):
            adopt(called)
            return getattr(called, name)(*args, **kwargs)
        if instance is None:
            raise ReferenceError(_FREED)
        bound = args if is_bound else (instance, *args)
        if not is_traced:
            method = getattr(type(instance), name) if hidden is None else hidden
            if always_wants_mode and type(innermost_mode()) is entered_mode:
                result = method(*bound, **kwargs)
            else:
                run = _runner(entered_mode, is_passive, instance, args, kwargs)
                result = run(method, *bound, **kwargs)
            return _stepwise(entered_mode, result) if type(result) is GeneratorType else result
        # In this frame, as after a graph break Dynamo would compile a helper anew for each module.
        method = _method_in_graph(look_up, latest)
        if not _needs_entering_in_graph(entered_mode, is_passive):
            return method(*bound, **kwargs)
        with entered_mode():
            return method(*bound, **kwargs)

    look_up()
    enter.__code__ = own_code(enter.__code__, f"{type(module).__name__}_{name}")
    enter.__name__, enter.__qualname__ = name, f"{type(module).__name__}.{name}"
    vars(enter)["stands_for_a_method"] = True
    if hidden is not None:
        vars(enter)["__wrapped__"] = hidden
    elif name != CALL:
        method = latest[0] if is_bound else MethodType(latest[0], module)
        enter.__doc__, vars(enter)["__signature__"] = method.__doc__, signature(method)
    return enter


def for_class(kind: type[nn.Module], method: Callable[..., Any], mark: str) -> Callable[..., Any]:
    """Stands for the call of any instance, and gives exact layers to those that have the mark."""
    is_passive = _is_from_a_library(kind, CALL)

    def enter(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, mark) is None:
            return method(self, *args, **kwargs)
        entered_mode = ModelLayers
        if not is_dynamo_compiling():
            if is_passive and not may_be_differentiated() and innermost_mode() is None:
                return method(self, *args, **kwargs)
            run = _runner(entered_mode, is_passive, self, args, kwargs)
            return run(method, self, *args, **kwargs)
        if not _needs_entering_in_graph(entered_mode, is_passive):
            return method(self, *args, **kwargs)
        with entered_mode():
            return method(self, *args, **kwargs)

    enter.__code__ = own_code(enter.__code__, f"{kind.__name__}_{CALL}")
    enter.__name__ = CALL
    return enter


def _is_from_a_library(kind: type[nn.Module], name: str) -> bool:
    """Such a method is passive: it needs its mode only for derivatives that its caller takes."""
    return str(getattr(kind, "forward" if name == CALL else name).__module__).startswith(LIBRARIES)


def _runner(
    mode: type[ModelMode],
    is_passive: bool,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Callable[..., Any]:
    """What takes the method and its arguments, and calls it under the right modes."""
    if is_passive and not _needs_layers(module, args, kwargs):
        return _run_without_layers
    if isinstance(module, nn.MultiheadAttention) and has_nested_query(args, kwargs):
        return partial(call_on_nested, mode is not ModelLayers)
    return _run if mode.is_in_force() else mode().run


def _stepwise(
    entered_mode: type[ModelMode], steps: Generator[Any, Any, Any]
) -> Generator[Any, Any, Any]:
    return (yield from drive(lambda *call: entered_mode().run(*call), steps))


def _run(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


_run_without_layers = partial(run_outside, ModelLayers)


@cache
def own_code(code: CodeType, name: str) -> CodeType:
    """Dynamo keeps only a few graphs for each code object."""
    return code.replace(co_name=name)


def _method_in_graph(look_up: Callable[[], None], latest: list[Any]) -> Any:
    """Dynamo cannot read a method off a class that is `allow_in_graph`, as in diffusers."""
    from ..._torch_internals.trace_time import run_while_tracing

    run_while_tracing(look_up)
    return latest[0]


def _needs_entering_in_graph(mode: type[ModelMode], is_passive: bool) -> bool:
    from ..._torch_internals.side_effects import allowing_side_effects
    from ..._torch_internals.trace_time import run_while_tracing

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


def _needs_layers(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if transforms_active() or forward_mode_active():
        return True
    if not torch.is_grad_enabled() or is_jit_tracing():  # which compares with a no_grad run
        return False
    if module.training or not isinstance(module, LAYERS_WITH_A_FAST_PATH):
        return True
    values = chain(args, kwargs.values(), module.parameters())
    return any(isinstance(x, Tensor) and x.requires_grad for x in values)
