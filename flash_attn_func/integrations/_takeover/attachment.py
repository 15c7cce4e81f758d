"""Makes a model enter a mode by itself, through attributes of its own modules.

A hook could not leave the mode after a KeyboardInterrupt, and a subclass would change the type by
which other libraries know a layer. So each module gets functions that hide its methods. They refer
to it weakly, so that a model is still freed as soon as it is dropped.
"""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any, Literal

import torch
from torch import nn
from torch.fx import GraphModule

from ..._torch_internals.modules import CALL, REPLICATE, remove_hook
from .entering import LIBRARIES, for_instance, own_code
from .fast_path import leave_when_compiled
from .model_modes import ModelLayers, ModelSdpa

Reason = Literal["replace_sdpa", "exact_derivatives", "func_attention"]
Reasons = frozenset[Reason]

_PLACE = "__reduce_ex__"  # of the attachment itself, where `copy` and `pickle` will call it
_RENAMING = "_renaming_of_methods"
# An older Dynamo cannot follow a method that is bound to another object than the module.
_FORWARD_CAN_BE_BOUND = torch.__version__ >= "2.13"
_NO_FORWARD = None, nn.Module.forward


def reasons_of(module: nn.Module) -> Reasons:
    attachment = vars(module).get(_PLACE)
    return attachment.reasons if isinstance(attachment, _Attachment) else frozenset()


def attach(module: nn.Module, reasons: Reasons) -> None:
    """Give this one module these reasons in the place of those that it has, if any."""
    if reasons == reasons_of(module):
        return
    _set_attributes(module, reasons)
    if isinstance(module, nn.MultiheadAttention):
        remove_hook(module, leave_when_compiled)
        if "replace_sdpa" in reasons:
            module.register_forward_pre_hook(leave_when_compiled, with_kwargs=True)


def _set_attributes(module: nn.Module, reasons: Reasons) -> nn.Module:
    attributes = vars(module)
    if reasons_of(module):
        attributes.pop(_PLACE).take_off(attributes)
    if reasons:
        names = [CALL] if reasons == {"func_attention"} else [CALL, *_methods(type(module))]
        hidden = {
            name: attributes.pop(name, None)
            for name in dict.fromkeys(names)
            if name not in attributes or callable(attributes[name])
        }
        attachment = _Attachment(module, reasons, hidden)
        attributes.update({_PLACE: attachment, **attachment.functions})
    return module


def _methods(kind: type[nn.Module]) -> Iterator[str]:
    """`forward`, and such methods as `encode`, but not those of a library's base classes."""
    bases = [
        base
        for base in kind.__mro__
        if getattr(base, "forward", None) not in _NO_FORWARD
        or not base.__module__.startswith((*LIBRARIES, "torch.", "huggingface_hub."))
    ]
    for name in sorted({name for base in bases for name in vars(base)}):
        is_own = name == "forward" or not (name.startswith("__") or hasattr(nn.Module, name))
        method = inspect.getattr_static(kind, name)
        if is_own and isinstance(method, (FunctionType, staticmethod, classmethod)):
            yield name


def _function(module: nn.Module, name: str, reasons: Reasons, hidden: Any) -> Callable[..., Any]:
    mode = ModelSdpa if "replace_sdpa" in reasons else ModelLayers
    return for_instance(mode, module, name, hidden, partial(_set_attributes, reasons=reasons))


class _Method:
    """Unlike a function, this is copied and pickled with its module, wherever it is stored."""

    def __init__(self, module: nn.Module, name: str, reasons: Reasons, hidden: Any) -> None:
        self._owner, self._recipe = weakref.ref(module), (name, reasons, hidden)
        self._function = _function(module, name, reasons, hidden)
        update_wrapper(self, self._function)
        self.__code__ = self._function.__code__  # which torch.compile asks for

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._owner(), *self._recipe)

    @property
    def forward(self) -> MethodType:
        """The same as a bound method, or Dynamo would compile each of a model's blocks anew."""

        owner, function = self._owner, self._function

        def forward(method: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(method, nn.Module):
                return method._function(*args, **kwargs)
            if method is owner():  # accelerate binds `__func__` to the model
                return function(*args, **kwargs)
            return type(method).forward(method, *args, **kwargs)

        given = inspect.signature(self._function)
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        forward.__code__ = own_code(forward.__code__, f"bound_{self.__code__.co_name}")
        forward.__doc__, vars(forward)["stands_for_a_method"] = self.__doc__, True
        vars(forward)["__signature__"] = given.replace(
            parameters=[first, *given.parameters.values()]
        )
        return MethodType(forward, self)


def _stand_in(module: nn.Module, name: str, reasons: Reasons, hidden: Any) -> Callable[..., Any]:
    if name == CALL or (name == "forward" and not _FORWARD_CAN_BE_BOUND):
        return _function(module, name, reasons, hidden)
    method = _Method(module, name, reasons, hidden)
    return method.forward if name == "forward" else method


class _Attachment:
    """One module's functions. It sees to it that any copy of the module gets its own."""

    def __init__(self, module: nn.Module, reasons: Reasons, hidden: dict[str, Any]) -> None:
        """`hidden` has each method's name, with what the instance had by that name, or None."""
        self.reasons, self._hidden = reasons, hidden
        self._owner: Callable[[], Any] = weakref.ref(module)
        self.functions: dict[str, Callable[..., Any]] = {
            name: _stand_in(module, name, reasons, own) for name, own in hidden.items()
        }
        # nn.DataParallel and torch.fx make their copies in ways of their own.
        for name in [REPLICATE, "__deepcopy__"] if isinstance(module, GraphModule) else [REPLICATE]:
            self.functions[name] = _attaching(self._owner, name, reasons)
        if isinstance(module, GraphModule):  # each has a class of its own, where `copy` looks
            type(module).__copy__ = _copy_graph_module  # type: ignore[method-assign,assignment]

    def take_off(self, attributes: dict[str, Any]) -> None:
        attributes.pop(_RENAMING, None)
        for name, function in self.functions.items():
            if attributes.get(name) is function:
                del attributes[name]
                if self._hidden.get(name) is not None:
                    attributes[name] = self._hidden[name]

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        bare: Any = object.__new__(type(self._owner()))
        vars(bare).update(vars(self._owner()))
        _set_attributes(bare, frozenset())
        create, arguments, *rest = bare.__reduce_ex__(protocol)
        if rest and isinstance(rest[0], dict):
            rest[0] = {_RENAMING: _Renaming(self), **rest[0]}
        return _recreate, (create, arguments, self.reasons), *rest

    def __deepcopy__(self, memo: dict[int, Any]) -> _Attachment:
        """For a module that copies its `__dict__`, as a parametrized one does. The functions come
        later in it, and are then found in the memo."""
        module, hidden = copy.deepcopy((self._owner(), self._hidden), memo)
        twin = _Attachment(module, self.reasons, hidden)
        self.rename(twin, memo)
        return twin

    def rename(self, twin: _Attachment, memo: dict[int, Any]) -> None:
        memo.update(
            {
                id(old): twin.functions[name]
                for name, old in self.functions.items()
                if name in twin.functions
            }
        )

    def copied_in(self, memo: dict[int, Any]) -> _Attachment:
        return vars(memo[id(self._owner())])[_PLACE]


class _Renaming:
    """First in a module's state. After it, `deepcopy` maps a method that someone has stored to the
    copy's, where it would otherwise keep the original's function."""

    def __init__(self, attachment: _Attachment) -> None:
        self._attachment = attachment

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        self._attachment.rename(self._attachment.copied_in(memo), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def _recreate(create: Callable[..., Any], arguments: Any, reasons: Reasons) -> nn.Module:
    return _set_attributes(create(*arguments), reasons)


def _copy_graph_module(module: GraphModule) -> nn.Module:
    twin = super(type(module), module).__copy__()  # type: ignore[misc]
    return _set_attributes(twin, reasons_of(module))


def _attaching(owner: Callable[[], Any], name: str, reasons: Reasons) -> Callable[..., Any]:
    return lambda *args: _set_attributes(getattr(type(owner()), name)(owner(), *args), reasons)
